"""The commands as typed functions."""

from metaharness.environments.alfworld.fetch import fetch
from metaharness.errors import InputError
from metaharness.evaluation.evaluate import EvalResult, estimate_eval, evaluate
from metaharness.options import Options
from metaharness.report.promotion import promote
from metaharness.report.reading import compare, diff, log, show
from metaharness.search.records import SearchResult
from metaharness.search.running import estimate_search, search
from metaharness.start.demo import demo
from metaharness.start.doctor import doctor
from metaharness.start.play import play
from metaharness.start.project import init
from metaharness.traces.reader import read_trace

__all__ = [
    "EvalResult",
    "InputError",
    "Options",
    "SearchResult",
    "compare",
    "demo",
    "diff",
    "doctor",
    "estimate_eval",
    "estimate_search",
    "evaluate",
    "fetch",
    "init",
    "log",
    "play",
    "promote",
    "read_trace",
    "search",
    "show",
]
