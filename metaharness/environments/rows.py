"""Reads labelled rows from JSON Lines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from metaharness.errors import InputError
from metaharness.types import Split

SPLIT_FILES: dict[str, Split] = {
    "train": "train",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
    "dev": "dev",
    "test": "test",
}
TEXT_KEYS = ("question", "text", "input", "prompt", "sentence")
LABEL_KEYS = ("answer", "label", "target", "output", "class", "category")


@dataclass(frozen=True)
class Row:
    text: str
    label: str
    instruction: str


def read_splits(path: Path) -> dict[Split, list[Row]]:
    """A folder's train, val or dev, and test files; or one file, with no splits."""
    if path.is_file():
        return {"all": _read_file(path)}
    if not path.is_dir():
        raise InputError(f"There is no file or folder {path}.")
    files: dict[Split, Path] = {}
    for file in sorted(path.iterdir()):
        if file.is_file() and (split := SPLIT_FILES.get(file.stem.casefold())):
            if split in files:
                raise InputError(f"{files[split]} and {file} are both the {split} split. Keep one.")
            files[split] = file
    if not files:
        raise InputError(
            f"{path} has no train.jsonl, dev.jsonl or test.jsonl. Add them, or name a file."
        )
    return {split: _read_file(file) for split, file in files.items()}


def _read_file(path: Path) -> list[Row]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as JSON Lines in UTF-8.") from None
    rows = [_row(line, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def _row(line: str, where: str) -> Row:
    try:
        fields = msgspec.json.decode(line.strip(), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(
            f"{where}: {error}. The file must be JSON Lines: one object a line, such as "
            '{"text": "...", "label": "..."}.'
        ) from None
    instruction = _field(fields, ("instruction",), where, required=False)
    return Row(_field(fields, TEXT_KEYS, where), _field(fields, LABEL_KEYS, where), instruction)


def _field(
    fields: dict[str, Any], names: tuple[str, ...], where: str, required: bool = True
) -> str:
    keys = [key for key in fields if key.strip().casefold() in names]
    if len(keys) > 1:
        raise InputError(f"{where} has both {keys[0]!r} and {keys[1]!r}. Rename the one not meant.")
    if not keys and required:
        raise InputError(
            f"{where} has none of the keys {', '.join(names)}. It has: {', '.join(fields)}."
        )
    value = fields[keys[0]] if keys else None
    if isinstance(value, list | dict):
        raise InputError(f"{where}: {keys[0]!r} must be one text or number.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a table's export writes the label 1 as 1.0
    text = "" if value is None else str(value).strip()
    if required and not text:
        raise InputError(f"{where}: {keys[0]!r} is empty. Fill it in, or remove the row.")
    return text
