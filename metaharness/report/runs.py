"""Finds the runs under a folder, and reads what each says of itself."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metaharness.core import storage
from metaharness.core.errors import InputError, nearest
from metaharness.core.types import Record
from metaharness.episode.ledger import Amount, Ledger
from metaharness.harness.trees import is_run
from metaharness.report.index import open_index, stamp_of
from metaharness.run.folder import folder_named, in_use, known_runs, run_holding
from metaharness.run.layout import MANIFEST, METRICS, RESULT, RUNS, ledgers_in, with_result
from metaharness.run.project import log_reading
from metaharness.search.history import Search, known_searches, load_search
from metaharness.traces.reader import Trace, read_trace


class Spent(Record, frozen=True):
    calls: float
    tokens: float
    usd: float | None
    unanswered_usd: float = 0  # the worst case of calls that are in flight, or were lost


@dataclass(frozen=True)
class RunState:
    """How a run, or one evaluation inside a trial, stands."""

    result: dict[str, Any]  # its result.json, without the score of each task
    spent: Spent
    state: str  # a stop reason, "running" or "unfinished"
    changed: float


def search_named(name: str | Path) -> Search | None:
    """A search wins over a folder of its name that is no run. ./NAME is always the folder."""
    if str(name).startswith(".") or is_run(Path(name)):
        return None
    with suppress(InputError):  # it is none; or it is damaged or just begun, as its pages say
        return load_search(str(name))
    return None


def locate(name: str | Path) -> Path:
    """A search, a folder, or the name of a run in the default one."""
    if search := search_named(name):
        if not search.folder:
            raise InputError(f"Only the tags of {name} are here, and they hold no episode.")
        return search.folder.resolve()
    if (folder := folder_named(name)).is_dir() or folder == RUNS:  # the first run will make it
        return folder.resolve()
    hint = f" {nearest(str(name), known)}" if (known := {*known_runs(), *known_searches()}) else ""
    raise InputError(f"{name} is no run, and no folder of runs.{hint}")


def whole_run(name: str | Path) -> Path:
    """As `locate`, but a folder inside a run stands for the run."""
    root = locate(name)
    runs = (with_result(each) for each in (root, *root.parents) if (each / MANIFEST).is_file())
    return next(runs, root)


def check_out(out: Path, folder: bool = False) -> None:
    if out.is_file() if folder else out.is_dir():
        raise InputError(f"--out {out} is a {'file' if folder else 'folder'}. Choose another name.")


def runs_under(root: Path) -> Iterator[Path]:
    for name, folders, files in os.walk(root):
        if MANIFEST in files:
            yield Path(name)
        own = (each for each in folders if not each.startswith(".") and each != "node_modules")
        folders[:] = [] if MANIFEST in files else sorted(own)


def state_of(folder: Path) -> RunState:
    ledgers = ledgers_in(folder)
    path = max(
        [folder / RESULT, *folder.glob(f"reports/*/{RESULT}"), folder / "data.json"], key=_time
    )
    with open_index(folder) as index:
        result = index.kept("result", stamp_of(path), dict[str, Any], lambda: _result(path))
        spent = index.kept("spent", stamp_of(*ledgers), Spent, lambda: _spent(ledgers))
    if "model_calls" in result and not any(map(Path.exists, ledgers)):  # it was made from tags
        tokens = result["input_tokens"] + result["output_tokens"]
        spent = Spent(result["model_calls"], tokens, result["cost_usd"])
    written = [*ledgers, folder / MANIFEST, folder / METRICS, *folder.glob(f"rows/*/{METRICS}")]
    changed = max(map(_time, [path, *written, *folder.glob("episodes/*/")]))
    state = "running" if in_use(folder) else result.get("stop_reason", "unfinished")
    return RunState(result, spent, state, changed)


def open_trace(path: Path) -> Trace:
    log_opened(path, trace := read_trace(path))
    return trace


def log_opened(path: Path, trace: Trace) -> None:
    """To read a trace of test is a look at test."""
    if (spec := trace.start.spec) and (run := run_holding(path.resolve())):
        name = run[1].settings.get("tasks", [""])[0]
        log_reading(name, spec.task, run[1].id, spec.harness, path)


def _time(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


def _result(path: Path) -> dict[str, Any]:
    result: dict[str, Any] = storage.load(path, dict[str, Any]) if path.exists() else {}
    for each in (result.get("measurement", {}), *rows_in(result)):
        each.pop("by_task", None)
    return result


def rows_in(result: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a study. SFT's `rows` is a count."""
    return rows if isinstance(rows := result.get("rows"), list) else []


def _spent(paths: list[Path]) -> Spent:
    ledgers = list(map(Ledger, paths))
    paid = sum((each.confirmed for each in ledgers), Amount())
    usd = paid.usd if all(each.priced for each in ledgers) else None
    return Spent(paid.calls, paid.tokens, usd, sum(e.spent.usd - e.confirmed.usd for e in ledgers))
