"""A run: a folder, a budget, and the tasks and models that it plays."""

import os

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # a node of a cluster needs no git

from metaharness.environments import load_tasks
from metaharness.environments.overlap import original
from metaharness.episode.interrupts import blocking, letting_calls_land
from metaharness.run.division import remember_division
from metaharness.run.folder import Trainee, claim, is_former, run_holding
from metaharness.run.layout import METRICS, RESULT, RUNS, snapshot_folder
from metaharness.run.learning import Learner
from metaharness.run.measurement import Cost, Score, Traces, measure
from metaharness.run.preflight import ASSUMPTIONS, run_preflight, total
from metaharness.run.progress import duration
from metaharness.run.results import Check, Ending, Estimate, EvalResult, Result, run_check, store
from metaharness.run.rollouts import together
from metaharness.run.run import Run, to_learn_from
from metaharness.run.setup import Players
from metaharness.run.snapshots import learned_from
from metaharness.run.spending import cap_of, spent_in, whole_ledger
from metaharness.run.splits import divided, draw, in_split, lacks_dev, sample
from metaharness.run.staleness import generation
from metaharness.run.statistics import Gain, paired_gain
