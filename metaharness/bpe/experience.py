"""Experience: a bank of lessons that outlive an episode."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import msgspec
from msgspec.structs import replace

from metaharness.bpe.ranking import Index

Category = Literal["general", "task", "mistake", "search"]
TITLES: dict[Category, str] = {
    "general": "General skills",
    "task": "Skills for this kind of task",
    "mistake": "Common mistakes",
    "search": "Where to look first",
}

# Sharing only such a word is no match.
_FILLERS = {"a", "an", "and", "at", "in", "is", "it", "of", "on", "some", "the", "to", "with"}


class Lesson(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: int
    category: Category
    text: str
    task_type: str = ""  # if set, only tasks of this type recall it
    uses: int = 0
    sources: tuple[str, ...] = ()  # the latest tasks of the batches that wrote it


class Bank(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """Immutable, so that a whole batch of episodes reads the same lessons."""

    format: Literal[1] = 1
    lessons: tuple[Lesson, ...] = ()
    next_id: int = 1
    pending: tuple[str, ...] = ()  # notes that no consolidation has taken in yet

    @cached_property
    def _index(self) -> Index:
        return Index([lesson.text for lesson in self.lessons])

    def recall(self, query: str, task_type: str = "", count: int = 3) -> list[Lesson]:
        """The best matches of each category. General and task-type lessons need no shared word."""
        found: dict[Category, list[Lesson]] = {category: [] for category in TITLES}
        words = [word for word in query.split() if word.casefold() not in _FILLERS]
        for position, score in self._index.rank(" ".join(words)):
            lesson = self.lessons[position]
            matches = score > 0 or lesson.category == "general"
            fits = lesson.task_type == task_type if lesson.task_type else matches
            if fits and len(found[lesson.category]) < count:
                found[lesson.category].append(lesson)
        return [lesson for lessons in found.values() for lesson in lessons]

    def used(self, ids: Iterable[int]) -> "Bank":
        uses = Counter(ids)
        counted = (replace(each, uses=each.uses + uses[each.id]) for each in self.lessons)
        return replace(self, lessons=tuple(counted))

    def dumps(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def view(lessons: Iterable[Lesson]) -> str:
    lines: list[str] = []
    category = None
    for lesson in lessons:
        if lesson.category != category:
            category = lesson.category
            lines.append(f"{TITLES[category]}:")
        lines.append(f"- {lesson.text}")
    return "\n".join(lines)
