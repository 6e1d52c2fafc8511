"""What a text means as an answer. The agent and the host share these rules."""

import unicodedata
from collections.abc import Sequence


def fold(label: str) -> str:
    """A label without its letter case, spacing, closing full stop, quotes or emphasis."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return text.lstrip("\"'`* ").rstrip("\"'`*.。 ") or text


def is_finish(command: str, admissible: Sequence[str]) -> bool:
    """Every environment accepts `finish`, unless that is one of its own commands or labels."""
    return fold(command) == "finish" and "finish" not in map(fold, admissible)
