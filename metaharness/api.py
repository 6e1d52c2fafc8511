"""The commands as typed functions."""

from metaharness import experience
from metaharness.environments.alfworld.fetch import fetch
from metaharness.errors import InputError
from metaharness.evaluation.evaluate import EvalResult, estimate_eval, evaluate
from metaharness.options import Options, Reading, Strategy
from metaharness.report.export import export
from metaharness.report.promotion import promote
from metaharness.report.reading import compare, diff, log, show
from metaharness.search.records import SearchResult
from metaharness.search.running import estimate_search, search
from metaharness.start.demo import demo
from metaharness.start.doctor import doctor
from metaharness.start.play import play
from metaharness.start.project import init
from metaharness.traces.reader import read_trace
from metaharness.trials.ablate import ablate, estimate_ablate
from metaharness.trials.fork import fork
from metaharness.trials.gate import estimate_gate, gate
from metaharness.trials.rescore import rescore
from metaharness.trials.transfer import estimate_transfer, transfer
from metaharness.viewer.report import report
from metaharness.viewer.server import view

__all__ = [
    "EvalResult",
    "InputError",
    "Options",
    "Reading",
    "SearchResult",
    "Strategy",
    "ablate",
    "compare",
    "demo",
    "diff",
    "doctor",
    "estimate_ablate",
    "estimate_eval",
    "estimate_gate",
    "estimate_search",
    "estimate_transfer",
    "evaluate",
    "experience",
    "export",
    "fetch",
    "fork",
    "gate",
    "init",
    "log",
    "play",
    "promote",
    "read_trace",
    "report",
    "rescore",
    "search",
    "show",
    "transfer",
    "view",
]
