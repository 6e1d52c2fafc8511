"""Counts the looks at a task set's test split, across a project's runs."""

from datetime import UTC, datetime

from filelock import FileLock

from metaharness.evaluation.splits import in_split, split_by_hash
from metaharness.harness.repository import project_root
from metaharness.storage import Log, digest, ignored_folder
from metaharness.types import Record, TaskSet

FOLDER, FILE = ".metaharness", "looks.jsonl"


class Look(Record, frozen=True):
    test_split: str
    run: str
    harness: str  # its hash, or its commit in a search
    where: str
    time: datetime


def log_look(task_set: TaskSet, run: str, harness: str, where: object) -> None:
    """Record a look before it is taken. Resuming it does not count again."""
    folder = ignored_folder(project_root() / FOLDER)
    with FileLock(folder / "looks.lock"):
        if (run, harness) not in _looks(task_set):
            look = Look(_test_split(task_set), run, harness, str(where), datetime.now(UTC))
            Log(folder / FILE).append(look)


def count_looks(task_set: TaskSet) -> int:
    return len(_looks(task_set))


def _looks(task_set: TaskSet) -> set[tuple[str, str]]:
    split, log = _test_split(task_set), Log(project_root() / FOLDER / FILE)
    return {(look.run, look.harness) for look in log.read(Look) if look.test_split == split}


def _test_split(task_set: TaskSet) -> str:
    tasks = in_split(split_by_hash(task_set.tasks), "test")
    return digest(task_set.name, sorted(task.id for task in tasks))[:16]
