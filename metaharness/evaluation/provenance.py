"""A snapshot names the tasks that it learned from, so that they never pass for held-out ones."""

from collections.abc import Iterable, Sequence

from metaharness import storage
from metaharness.errors import InputError
from metaharness.types import Files, Record, Task, TaskSet

FILE = "learned-from.json"


class LearnedFrom(Record, frozen=True):
    tasks: dict[str, list[str]]  # ids, by the name of their task set


def _read(memory: Files) -> dict[str, list[str]]:
    if FILE not in memory:
        return {}
    return dict(storage.loads(memory[FILE], LearnedFrom, f"The memory's {FILE}").tasks)


def stamped(old: Files, new: Files, task_set: TaskSet, ids: Iterable[str]) -> Files:
    """`new`, with the host's own record of where it came from, whatever a hook wrote there."""
    if new == old:
        return old
    return new | {FILE: storage.dumps(_joined(_read(old), {task_set.name: list(ids)}))}


def of_both(one: Files, other: Files) -> LearnedFrom:
    return _joined(_read(one), _read(other))


def _joined(one: dict[str, list[str]], other: dict[str, list[str]]) -> LearnedFrom:
    return LearnedFrom({n: sorted({*one.get(n, ()), *other.get(n, ())}) for n in one | other})


def count_seen(memory: Files, task_set: TaskSet, tasks: Sequence[Task]) -> int:
    """How many of `tasks` the memory has learned from. Any of dev or test is an error."""
    ids = set(_read(memory).get(task_set.name, ()))
    seen = [task for task in tasks if task.id in ids]
    if held_out := [task for task in seen if task.split in ("dev", "test")]:
        raise InputError(
            f"The memory has learned from {len(held_out)} of these {held_out[0].split} tasks, so "
            "they are not held out. Use other tasks, or another --memory, such as an empty folder."
        )
    return len(seen)
