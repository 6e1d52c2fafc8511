"""Standard output. Text from tasks and models stays text: no markup and no terminal codes."""

import re
import sys
from collections.abc import Iterable, Sequence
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
    sys.stdout.buffer.write(msgspec.json.encode(value, enc_hook=str) + b"\n")
    sys.stdout.flush()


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
