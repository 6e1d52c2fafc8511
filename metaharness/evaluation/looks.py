"""Counts the looks at a task set's test split, across a project's runs."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from metaharness.evaluation.splits import in_split, split_by_hash
from metaharness.harness.repository import project_root
from metaharness.storage import Log, ignored_folder
from metaharness.types import Record, Task, TaskSet

FOLDER, FILE = ".metaharness", "looks.jsonl"

_read: set[tuple[Path, str, str]] = set()  # spares an export a reading of the log for each trace


class Look(Record, frozen=True):
    task_set: str
    tasks: list[str]
    run: str
    harness: str  # its hash, or its commit in a search
    where: str
    time: datetime


def log_look(
    task_set: TaskSet, tasks: Sequence[Task], run: str, harness: str, where: object
) -> None:
    """Record a look before it is taken, if `tasks` hold any of test. A resume is no new look."""
    if not (ids := sorted(_test_ids(tasks))):
        return
    folder = ignored_folder(project_root() / FOLDER)
    with FileLock(folder / "looks.lock"):
        if (run, harness) not in _looks(task_set):
            look = Look(task_set.name, ids, run, harness, str(where), datetime.now(UTC))
            Log(folder / FILE).append(look)


def log_reading(task_set: str, task: Task, run: str, harness: str, trace: Path) -> None:
    """All the test traces of one harness in one run are one look, in the run's own project."""
    logs = (folder / FOLDER / FILE for folder in trace.resolve().parents)
    if task.split == "test" and (key := (trace.resolve().parent, run, harness)) not in _read:
        path = next(filter(Path.is_file, logs), None) or project_root() / FOLDER / FILE
        with FileLock(ignored_folder(path.parent) / "looks.lock"):
            look = Look(task_set, [task.id], f"{run} read", harness, str(trace), datetime.now(UTC))
            if not any((e.run, e.harness) == (look.run, harness) for e in Log(path).read(Look)):
                Log(path).append(look)
        _read.add(key)


def count_looks(task_set: TaskSet) -> int:
    return len(_looks(task_set))


def _looks(task_set: TaskSet) -> set[tuple[str, str]]:
    """Those at any of today's test tasks, so that adding a task does not reset the count."""
    ids = _test_ids(task_set.tasks)
    return {
        (look.run, look.harness)
        for look in Log(project_root() / FOLDER / FILE).read(Look)
        if look.task_set == task_set.name and not ids.isdisjoint(look.tasks)
    }


def _test_ids(tasks: Sequence[Task]) -> set[str]:
    return {task.id for task in in_split(split_by_hash(tasks), "test")}
