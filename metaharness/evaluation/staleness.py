"""A score stands only while the labels and the user's code that gave it are the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from metaharness.storage import Log
from metaharness.types import TaskSet

INPUTS = "inputs.jsonl"
SUPERSEDED = "superseded"
_PARTS = ".", "candidates/*", "candidates/*/rival", "before", "after", "hunks/*"
_RESULTS = "episodes", "learning", "summaries", "result.json"


def changed_input(folder: Path, task_set: TaskSet) -> str | None:
    """A file that the environment or the grader used in this run, and that has changed since."""
    if not (code := task_set.code):
        return None
    if (folder / INPUTS).exists():
        return code.changed(dict(Log(folder / INPUTS).read(tuple[str, str])))
    # The first release recorded no hashes, so the files' times must tell.
    traces = (path for part in _PARTS for path in folder.glob(f"{part}/episodes/*/*"))
    begun = min((path.stat().st_mtime for path in traces), default=float("inf"))
    edited = (path for path in code.files[1:] if path.exists() and path.stat().st_mtime > begun)
    return next((path.name for path in edited), None)


@contextmanager
def recording_inputs(folder: Path, task_set: TaskSet) -> Iterator[None]:
    if not (code := task_set.code):
        yield
        return
    log = Log(folder / INPUTS, paid=True)
    recorded = dict(log.read(tuple[str, str]))
    code.listener = lambda *entry: log.append(entry)
    try:
        for name, hash in [*code.hashes.items()]:
            if recorded.get(name) != hash:
                log.append((name, hash))
        yield
    finally:
        code.listener = None


def generation(folder: Path) -> int:
    """How often this run's results have been set aside."""
    return len([*folder.glob(f"{SUPERSEDED}/*")])


def set_aside(folder: Path) -> Path:
    """The replies stay, so playing again pays only for requests that have changed."""
    place = folder / SUPERSEDED / str(generation(folder) + 1)
    found = [path for part in _PARTS for name in _RESULTS for path in folder.glob(f"{part}/{name}")]
    for path in [*found, *folder.glob(INPUTS)]:  # the last, or a kill would leave stale ones
        (target := place / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return place
