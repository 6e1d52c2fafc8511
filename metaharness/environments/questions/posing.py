"""Completes each row's question with its passage and its choices, and finds its bare answer."""

import re
from dataclasses import replace

from metaharness.environments.questions import assertions
from metaharness.environments.questions.choices import WAYS, choice_columns, choices_in, way_of
from metaharness.environments.questions.passages import (
    DOUBTFUL,
    is_prose,
    passage,
    passage_columns,
)
from metaharness.environments.questions.rows import LIKE_A_LABEL, Row, Table
from metaharness.environments.tables.columns import plain, with_nested
from metaharness.errors import InputError
from metaharness.labels import boxed
from metaharness.options import Reading

CHOICES = "the choices"  # among a row's parts
TELLING = re.compile(rf"(?i)^__|rationale|explanation|reference|ideal|{LIKE_A_LABEL.pattern}")
ENDING = re.compile(r"(?s).*(?:####|\S\s+The (?:final )?answer is:?)\s*([^\n#]+?)\.?")


def pose(table: Table, source: str, reading: Reading, needs_label: bool) -> None:
    _add_passages(table, reading)
    if names := choice_columns(_idle(table)):
        _add_choices(table, names, source, reading, needs_label)


def has_assertions(table: Table) -> bool:
    return any(map(assertions.COLUMN.fullmatch, table.columns.used.get("label", ())))


def keep_final_answers(table: Table) -> bool:
    """Whether the labels were worked solutions, as GSM8K's are."""
    if sum(bool(_final(str(row.label))) for row in table.rows) <= len(table.rows) / 2:
        return False
    table.drop(
        lambda row: "" if _final(str(row.label)) else "its label, unlike most, has no final answer."
    )
    table.relabel(_final)
    table.notes.append("The labels are worked solutions, so their final answers are graded.")
    return True


def _final(label: str) -> str:
    answer = boxed(label) or (ending[1] if (ending := ENDING.fullmatch(label)) else "")
    return (
        answer.replace(",", "")
        if re.fullmatch(r"-?\d{1,3}(,\d{3})+", answer) and "####" in label
        else answer
    )


def _idle(table: Table) -> list[str]:
    """The columns that have no purpose yet, and the fields inside or beside the text."""
    used = {name for own in table.columns.used.values() for name in own}
    texts = table.columns.used.get("text", ())
    parents = {"", *texts, *(name.rpartition(".")[0] for name in texts)}
    inner = (
        name for name in with_nested(table.rows[0].cells) if name.rpartition(".")[0] in parents
    )
    return [name for name in dict.fromkeys([*table.columns.unused, *inner]) if name not in used]


def _add_passages(table: Table, reading: Reading) -> None:
    idle, rows = _idle(table), table.rows

    def adds(name: str) -> bool:
        texts = ((passage(_cell(row, name)), row) for row in rows)
        return any(is_prose(t) and t not in row.text and t not in row.labels for t, row in texts)

    # What is inside a text that is an object is shown already.
    idle = [name for name in idle if name.rpartition(".")[0] not in table.columns.used["text"]]
    names = [*filter(adds, passage_columns(idle, titled=bool(reading.header)))]
    if has_assertions(table):  # there, every other column is a variable of the prompt
        names = [name for name in idle if not TELLING.search(name)]
    shown = [] if reading.text_column else names
    left = [*names, *(name for name in idle if plain(name) in DOUBTFUL and adds(name))]
    if left := [name for name in dict.fromkeys(left) if name not in shown]:
        table.notes.append(
            f"The model does not see {', '.join(map(repr, left))}. If the question needs more "
            "columns, name them all with --text-column."
        )
    if not shown:
        return
    main = next(iter(table.columns.used["text"])).rpartition(".")[2]
    table.columns.use("context", shown)

    def with_passages(row: Row) -> Row:
        parts = {name: passage(_cell(row, name)) for name in shown}
        named = [f"{name.rpartition('.')[2]}: {text}" for name, text in parts.items() if text]
        text = "\n\n".join([*named, f"{main}: {row.text}"]) if named else row.text
        return replace(row, text=text, parts={"": row.text} | parts)

    table.edit(with_passages)


def _add_choices(
    table: Table, names: list[str], source: str, reading: Reading, needs_label: bool
) -> None:
    def with_choices(row: Row) -> Row:
        cells = {name: _cell(row, name) for name in names}
        return replace(row, choices=choices_in(cells, names, row.labels))

    rows = [*map(with_choices, table.rows)]
    posed = [(row.choices, row.labels) for row in rows if row.choices]
    if not any(_cell(row, name) for row in rows for name in names):
        return
    way = way_of(posed, source) if reading.choice_label == "auto" else reading.choice_label
    if not posed or (needs_label and not way):
        if reading.text_column:
            return
        raise InputError(
            f"{source} seems to have choices in {', '.join(map(repr, names))}, but its labels name "
            "none of them. Name the label with --label-column, or the columns to show with "
            "--text-column."
        )
    # A question may hold its choices, and a list that every row shares may be just the labels.
    labels = {label for row in rows for label in row.labels}
    listed = not reading.grader and way == "text" and all({*c.texts} == labels for c, _ in posed)
    if listed or all(row.choices and row.choices.are_in(row.text, way) for row in rows):
        return

    def asked(row: Row) -> Row:
        assert row.choices
        label, shown = row.label, row.choices.shown
        if reading.grader in ("", "exact"):
            label = row.choices.letters(row.labels, way)
        elif way and not reading.grader.startswith("python:"):  # which knows its own labels
            label = tuple(map(row.choices.text_of, row.choices.letters(row.labels, way)))
        main = {"": row.text} if row.parts.get("") == "" else {}  # as where it is an instruction
        parts = row.parts | main | {CHOICES: shown}
        return replace(row, text=f"{row.text}\n\n{shown}", label=label, parts=parts)

    def fault(row: Row) -> str:
        if not row.choices:
            return "it does not have from 2 to 26 choices."
        if needs_label and not row.choices.letters(row.labels, way):
            return f"its label {row.label!r} is none of its choices' {WAYS[way]}."
        return ""

    table.edit(with_choices)
    table.drop(fault)
    table.edit(asked)
    table.columns.use("choices", names)
    if way:
        table.notes.append(f"The labels are the choices' {WAYS[way]}.")


def _cell(row: Row, name: str) -> object:
    return row.cells[name] if name in row.cells else with_nested(row.cells).get(name)
