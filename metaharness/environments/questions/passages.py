"""The columns that a question is asked about: a passage, a premise, retrieved documents."""

import re
from collections.abc import Iterable
from typing import Any

from metaharness.environments.tables.columns import plain
from metaharness.environments.tables.sheet import as_text, decoded

NAMES = re.compile(
    r"(?:retrieved|retrieval|source|reading|input|relevant)?"
    r"(?:contexts?|ctxs|passages?|paragraphs?|articles?|story|documents?|docs|background|scenario)"
    r"(?:text|\d+)?|premise|hypothesis|(?:sentence|question|text)[12ab]|table|schema|dialog(?:ue)?"
    r"|(?:chat|conversation)history"
)
# These may be the question's or mere records, so the user is told that they are left out.
DOUBTFUL = "title", "headline", "body", "description", "hint", "evidence", "response", "code"
# The fields of a passage that give the answer away, or are no part of its text.
HIDDEN = re.compile(r"answer|label|decision|pred|gold|rationale|^is|^has|score|url|id$|idx|meshes")


def passage_columns(names: Iterable[str], titled: bool) -> list[str]:
    own = {name: plain(name.rpartition(".")[2]) for name in names}
    more = {"title", "headline"} if titled else set()
    more |= {"evidence"} if "claim" in own.values() else set()
    return [name for name, last in own.items() if NAMES.fullmatch(last) or last in more]


def is_prose(text: str) -> bool:
    """Not an id, a file's name or a number."""
    return bool(re.search(r"\S\s+\S|[^\0-\u024f]{4}", text))


def passage(cell: Any) -> str:
    """A list is one of passages, each perhaps with a title and in sentences, as in HotpotQA."""
    return _joined(decoded(cell), ("\n\n", "\n", " "))


def _joined(value: Any, separators: tuple[str, ...]) -> str:
    if isinstance(value, dict):
        fields = {k: v for k, v in value.items() if not HIDDEN.search(plain(k))}
        sizes = {len(v) if isinstance(v, list) else 0 for v in fields.values()}
        if (
            len(sizes) == 1 and 0 not in sizes
        ):  # Arrow keeps a list of objects as an object of lists
            value = [*map(list, zip(*fields.values(), strict=True))]
        else:
            named = ((key, _joined(each, ("\n", " | "))) for key, each in fields.items())
            return "\n".join(f"{key}: {text}" for key, text in named if text)
    if not isinstance(value, list):
        return as_text(value)
    texts = (_joined(each, separators[1:] or separators) for each in value)
    return separators[0].join(filter(None, texts))
