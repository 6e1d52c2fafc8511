"""`promote`: copies a candidate and its memory into a folder."""

import logging
from pathlib import Path

from metaharness.errors import InputError
from metaharness.harness.repository import find_repository
from metaharness.harness.sources import with_memory
from metaharness.harness.trees import check_files, read_folder
from metaharness.report.history import load_entry
from metaharness.types import Files, Record


class Promoted(Record, frozen=True):
    name: str
    folder: str
    files: tuple[str, ...]


def promote(name: str, to: str | Path, *, force: bool = False) -> Promoted:
    """Make `to` hold the candidate. Unless forced, it overwrites only what git has committed."""
    entry, folder = load_entry(name), Path(to)
    files = with_memory(entry.harness, entry.memory)
    check_files(files)
    if folder.is_file() or (any(folder.glob("*")) and not (folder / "harness.toml").is_file()):
        raise InputError(f"{folder} holds something that is not a harness. Choose another --to.")
    old = read_folder(folder) if folder.exists() else {}
    lost = {path: data for path, data in old.items() if files.get(path) != data}
    if not force and (edited := _uncommitted(folder, lost)):
        raise InputError(
            f"{folder} has uncommitted edits that would be lost: {', '.join(edited)}. "
            "Commit them, choose another --to, or pass --force."
        )
    for path in lost:
        (folder / path).unlink()
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    if entry.caveat:
        logging.getLogger("metaharness").warning(f"Promoted {entry.name}, but {entry.caveat}.")
    return Promoted(entry.name, str(folder), tuple(sorted(files)))


def _uncommitted(folder: Path, files: Files) -> list[str]:
    repo = find_repository(folder.resolve()) if files else None
    if repo is None:
        return sorted(files)
    flags = "--no-optional-locks", "--literal-pathspecs", "status", "--porcelain", "--ignored"
    return [
        path
        for path in sorted(files)
        if repo.git.execute(["git", *flags, "--", str(folder.resolve() / path)])
    ]
