"""Applies a consolidator's edits to a bank: all of them, or none."""

from collections.abc import Collection, Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from metaharness.bpe.experience import Bank, Category, Lesson

PROTECTED_USES = 3  # a lesson recalled this often is not the consolidator's to delete
MOST_SOURCES = 32  # or a long training run would list every task under every lesson
Text = Annotated[str, msgspec.Meta(pattern=r"\S", max_length=1000)]


class BadEdits(ValueError):
    """The consolidator's reply cannot be applied. The message is meant for the consolidator."""


class Edit(msgspec.Struct, frozen=True, tag_field="op", tag=str.lower):
    pass


class Add(Edit, frozen=True):
    category: Category
    text: Text
    task_type: str | None = None


class Update(Edit, frozen=True):
    id: int
    text: Text


class Merge(Edit, frozen=True):
    ids: Annotated[list[int], msgspec.Meta(min_length=2)]
    text: Text


class Delete(Edit, frozen=True):
    id: int


class Edits(msgspec.Struct, frozen=True):
    edits: list[Add | Update | Merge | Delete]


def consolidate(
    bank: Bank, reply: str, task_types: Collection[str], sources: Sequence[str], capacity: int = 80
) -> Bank:
    """`task_types` are those a new lesson may name, and `sources` the batch's tasks."""
    try:
        edits = msgspec.json.decode(reply[reply.find("{") : reply.rfind("}") + 1], type=Edits).edits
    except msgspec.DecodeError as error:
        raise BadEdits(f"The reply is not the JSON object that was asked for: {error}.") from None
    lessons = {lesson.id: lesson for lesson in bank.lessons}
    next_id, batch = bank.next_id, tuple(sources)[-MOST_SOURCES:]

    def take(id: int) -> Lesson:
        if id not in lessons:
            raise BadEdits(f"There is no lesson {id}, or an earlier edit removed it.")
        return lessons.pop(id)

    def rewrite(ids: list[int], text: str) -> None:
        parts = [take(id) for id in ids]
        origin = dict.fromkeys([*(task for part in parts for task in part.sources), *sources])
        lessons[ids[0]] = replace(
            parts[0],
            text=text,
            task_type=parts[0].task_type if len({part.task_type for part in parts}) == 1 else "",
            uses=sum(part.uses for part in parts),
            sources=tuple(origin)[-MOST_SOURCES:],
        )

    for edit in edits:
        match edit:
            case Add(category, text, task_type):
                if task_type and task_type not in task_types:
                    known = ", ".join(sorted(task_types)) or "none"
                    raise BadEdits(f"Unknown task_type {task_type!r}. The known ones: {known}.")
                peers = [lesson for lesson in lessons.values() if lesson.category == category]
                if any((peer.text, peer.task_type) == (text, task_type or "") for peer in peers):
                    continue
                if len(peers) >= capacity:  # as in the paper; its code refuses the addition
                    take(min(peers, key=lambda lesson: (lesson.uses, lesson.id)).id)
                lessons[next_id] = Lesson(next_id, category, text, task_type or "", 0, batch)
                next_id += 1
            case Update(id, text):
                rewrite([id], text)
            case Merge(ids, text):
                rewrite(ids, text)
            case Delete(id):
                if (lesson := take(id)).uses >= PROTECTED_USES:
                    lessons[id] = lesson
    return Bank(lessons=tuple(lessons[id] for id in sorted(lessons)), next_id=next_id)
