"""Standard output. Text from tasks and models stays text: no markup and no terminal codes."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(plain(text), style))


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(_in_full(value), enc_hook=str) + b"\n")
    sys.stdout.flush()


def _in_full(value: Any) -> Any:
    """A stored record leaves out its defaults, which a user's script would have to know."""
    if isinstance(value, msgspec.Struct):
        config, names = value.__struct_config__, value.__struct_encode_fields__
        tag = {config.tag_field: config.tag} if config.tag else {}
        value = tag | dict(zip(names, msgspec.structs.astuple(value), strict=True))
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {name: _in_full(each) for name, each in value.items()}
    return [*map(_in_full, value)] if isinstance(value, list | tuple) else value


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def print_patch(patch: str) -> None:
    styles = {"+": "green", "-": "red", "@": "cyan"}
    for line in patch.splitlines():
        say(line, styles.get(line[:1], ""))
