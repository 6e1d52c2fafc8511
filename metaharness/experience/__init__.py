"""The `experience` commands, which `metaharness.api.experience` offers as functions."""

from metaharness.experience.consolidating import consolidate
from metaharness.experience.editing import edit, feedback, import_from, retire
from metaharness.experience.reading import diff, read, search, show

__all__ = [
    "consolidate",
    "diff",
    "edit",
    "feedback",
    "import_from",
    "read",
    "retire",
    "search",
    "show",
]
