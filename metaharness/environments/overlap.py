"""Keeps the splits apart."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from metaharness.errors import InputError
from metaharness.storage import digest
from metaharness.types import Split

T = TypeVar("T")
MOST_SHARED = 0.2  # of a held-out split


def original(id: str) -> str:
    """The id of the task that this one is a copy of, or its own."""
    return id.partition("#")[0]


def name_rows(
    splits: Mapping[Split, Sequence[tuple[object, T]]],
) -> tuple[dict[str, tuple[Split, T]], list[str]]:
    """Give each (content, row) an id, and drop the rows that a later split holds too.

    An id comes from the content, so it outlives a change of order. Also returns notes for the user.
    """
    named: dict[str, tuple[Split, T]] = {}
    later: dict[Split, set[str]] = {}
    notes = []
    for split in ("all", "test", "dev", "train"):
        rows = [(digest(content)[:12], row) for content, row in splits.get(split, ())]
        keys = {key for key, _ in rows}
        for other, held_out in later.items():
            if (shared := len(keys & held_out)) > max(MOST_SHARED * len(held_out), 1) or (
                shared and keys <= held_out
            ):
                raise InputError(
                    f"{shared} of the {len(held_out)} {other} tasks are in {split} too, so {other} "
                    "is not held out. Remove them from one of the two."
                )
        kept = [(key, row) for key, row in rows if not any(key in ids for ids in later.values())]
        if dropped := len(rows) - len(kept):
            notes.append(f"Dropped {dropped} from {split}, as a later split has the same task.")
        copies: dict[str, int] = {}
        for key, row in kept:
            copies[key] = copies.get(key, 0) + 1
            named[key if copies[key] == 1 else f"{key}#{copies[key]}"] = split, row
        if repeated := len(kept) - len(copies):
            notes.append(f"{repeated} of {split} repeat a task, and do not narrow an interval.")
        later[split] = keys
    return named, notes
