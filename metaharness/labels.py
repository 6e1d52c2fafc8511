"""What a text means as an answer. The agent and the host share these rules."""

import re
import unicodedata
from collections.abc import Sequence


def fold(label: str) -> str:
    """A label without its letter case, spacing, closing full stop, quotes or emphasis."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return text.lstrip("\"'`* ").rstrip("\"'`*.。 ") or text


def is_finish(command: str, admissible: Sequence[str]) -> bool:
    """Every environment accepts `finish`, unless that is one of its own commands or labels."""
    return fold(command) == "finish" and "finish" not in map(fold, admissible)


def boxed(text: str) -> str:
    """What the last `\\boxed{...}` holds, if it is closed."""
    *before, last = re.split(r"\\(?:boxed|fbox)\s*(?=\{)", text)
    depth = 0
    for mark in re.finditer(r"\\.|[{}]", last if before else ""):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if not depth:
            return last[1 : mark.start()].strip()
    return ""
