"""Reads the rows of a table as questions, split by split."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from metaharness.environments.tables import Cells, Columns, Sheet, Wanted, sheets_in, split_named
from metaharness.environments.tables.sheet import as_text
from metaharness.errors import InputError
from metaharness.limits import too_long
from metaharness.options import Reading
from metaharness.types import Split

TEXTS = "text", "question", "input", "prompt", "problem", "sentence", "query", "content", "message"
SUBJECTS = "subject", "type", "category", "topic"
TOTAL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|合计|总计):? [-\d.,]+")
NONE = "none"  # the label of a case whose list is empty
EXCEL_ERRORS = "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"


@dataclass(frozen=True)
class Row:
    text: str
    label: str | tuple[str, ...]  # a tuple if the cell was a list
    instruction: str
    group: str
    cells: Cells
    sheet: Sheet
    place: str
    parts: dict[str, str]  # of its text, by column

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else self.label


@dataclass(frozen=True)
class Table:
    splits: dict[Split, list[Row]]
    columns: Columns
    notes: list[str]

    @property
    def rows(self) -> list[Row]:
        return [row for own in self.splits.values() for row in own]

    def drop(self, fault: Callable[[Row], str]) -> None:
        """Refuse the rows that have one, or leave them out and list them."""
        for rows in self.splits.values():
            faults = list(map(fault, rows))
            for row, cause in compress(zip(rows, faults, strict=True), faults):
                row.sheet.bad(row.place, cause)
                self.notes.append(row.sheet.notes[-1])
            rows[:] = [row for row, cause in zip(rows, faults, strict=True) if not cause]

    def relabel(self, change: Callable[[str], str]) -> None:
        for rows in self.splits.values():
            rows[:] = (
                replace(r, label=change(r.label)) if isinstance(r.label, str) else r for r in rows
            )

    def described(self, source: str, kind: str) -> list[str]:
        sizes = ", ".join(f"{len(own):,} {split}" for split, own in self.splits.items())
        sizes = sizes.replace(" all", " rows, with no splits")
        return [f"Read {source}: {sizes}; {kind}.", self.columns.described(), *self.notes]


def read_table(
    source: str, reading: Reading, labels: Sequence[str], groups: Sequence[str], needs_label: bool
) -> Table:
    """`labels` and `groups` are the usual names of those columns."""
    texts = {f"text {n}" * (n > 1) or "text": name for n, name in enumerate(reading.text_column, 1)}
    wanted = {use: Wanted([name], "--text-column", True) for use, name in texts.items()}
    wanted = wanted or {"text": Wanted(TEXTS, "--text-column")}
    wanted["label"] = Wanted(labels, "--label-column", required=needs_label)
    if reading.label_column:
        wanted["label"] = Wanted([reading.label_column], "--label-column", True)
    wanted |= {"instruction": Wanted(["instruction"]), "split": Wanted(["split"])}
    columns = Columns(wanted | {"subject": Wanted(groups)})
    sheets, notes = _by_split(sheets_in(source, columns, reading.skip_bad_rows), source)
    splits = defaultdict[Split, list[Row]](list)
    for split, sheet in sheets:
        empty = True
        for place, cells in sheet.rows:
            empty, own = False, columns.pick(cells, f"{sheet.name}, {place}")
            parts = {name: as_text(own.get(use)) for use, name in (texts or {"text": ""}).items()}
            text = "\n\n".join(f"{n}: {t}" if len(parts) > 1 else t for n, t in parts.items())
            text, instruction = text * any(parts.values()), as_text(own.get("instruction"))
            if not text:  # as in Alpaca's rows with no input
                text, instruction = instruction, ""
            label, subject = _label(own.get("label")), as_text(own.get("subject"))
            row = Row(text, label, instruction, subject, cells, sheet, place, parts)
            named = split_named(as_text(own["split"])) if "split" in own else split
            if not named or split not in ("all", named):
                valid = "train, dev or test" if split == "all" else split
                sheet.bad(place, f"its split is {own['split']!r}, not {valid}.")
            elif fault := _fault(row, own.get("label"), needs_label):
                sheet.bad(place, fault)
            else:
                splits[named].append(row)
        if empty and not sheet.notes:
            raise InputError(f"{sheet.name} has no rows.")
        notes += sheet.notes
    if not splits:
        raise InputError(f"{source} has no row to use. {' '.join(notes[:3])}".strip())
    if "all" in splits and len(splits) > 1:
        row = splits["all"][0]
        raise InputError(f"{row.sheet.name}, {row.place} has no split, and other rows have one.")
    order: tuple[Split, ...] = "train", "dev", "test", "all"
    return Table({split: splits[split] for split in order if split in splits}, columns, notes)


def _label(cell: Any) -> str | tuple[str, ...]:
    if isinstance(cell, dict) and "text" in cell:  # SQuAD's
        cell = cell["text"]
    if isinstance(cell, str) and re.fullmatch(r"\[(['\"].*['\"])?\]", cell.strip()):  # pandas's CSV
        with suppress(SyntaxError, ValueError, RecursionError):
            cell = ast.literal_eval(cell.strip())
    return tuple(map(as_text, cell or [NONE])) if isinstance(cell, list) else as_text(cell)


def _fault(row: Row, cell: Any, needs_label: bool) -> str:
    if refusal := too_long("it", sum(map(len, (row.text, row.instruction, *row.labels)))):
        return refusal
    marks = len(row.labels) > 2 and set(row.labels) <= {"0", "1", "true", "false"}
    faults = {
        "it has no text.": not row.text,
        "it has no label.": needs_label and not all(row.labels),
        "its label is an object, not a text.": needs_label
        and isinstance(cell, dict)
        and "text" not in cell,
        "its label marks classes by position. List their names.": needs_label and marks,
        "it looks like a spreadsheet's total.": TOTAL.fullmatch(f"{row.text} {row.label}"),
        "it holds a spreadsheet's error in place of a value.": {row.text, row.label}
        & {*EXCEL_ERRORS},
    }
    return next((cause for cause, holds in faults.items() if holds), "")


def _by_split(sheets: list[Sheet], source: str) -> tuple[list[tuple[Split, Sheet]], list[str]]:
    """A table alone has no splits. Of several, each must name one."""
    if len(sheets) == 1 and split_named(sheets[0].title) in (None, "train"):
        return [("all", sheets[0])], []
    named = [(split, sheet) for sheet in sheets if (split := split_named(sheet.title))]
    if not named:
        titles = ", ".join(sheet.title for sheet in sheets[:10])
        raise InputError(
            f"{source} has several tables: {titles}. Name them train, dev and test, or give one."
        )
    first: dict[Split, Sheet] = {}
    for split, sheet in named:
        if first.setdefault(split, sheet) is not sheet and "-of-" not in sheet.title:
            raise InputError(
                f"{first[split].name} and {sheet.name} are both the {split} split. Keep one."
            )
    left = [sheet.name for sheet in sheets if not split_named(sheet.title)]
    return named, [f"Left out {name}: it names no split." for name in left]
