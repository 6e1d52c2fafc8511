"""Keeps this machine's paths out of what is sent to others."""

import re
from pathlib import Path


def without_paths(message: object) -> str:
    """An absolute path keeps only its last part."""
    text = re.sub(f"{re.escape(str(Path.cwd()))}(?=/)", "/folder", str(message))  # with any spaces
    return re.sub(r"(?<![\w.])(?<!:/)/(?:[^/\s]+/)+", "…/", text)


def portable(name: str, root: Path) -> str:
    """The name of tasks or of a model, on one line, with no login and any path as from `root`."""
    name = " ".join(re.sub(r"(?<=://)[^/]*@", "", name).split())
    if not (found := re.fullmatch(r"((?:model )?[\w-]+[:/])?(/.*)", name)):
        return name
    kind, path = found[1] or "", Path(found[2])
    return f"{kind}{path.relative_to(root) if path.is_relative_to(root) else Path('…', path.name)}"
