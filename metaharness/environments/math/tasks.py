"""The task set."""

import dataclasses

from metaharness.environments.math.verifier import require_math
from metaharness.environments.questions.graders import load_grader, needs_label
from metaharness.environments.questions.rows import SUBJECTS, read_table
from metaharness.environments.questions.tasks import task_set
from metaharness.environments.tables import paths_of
from metaharness.errors import InputError
from metaharness.labels import boxed
from metaharness.options import Reading
from metaharness.storage import digest
from metaharness.types import Brief, TaskSet

ANSWERS = (
    "answer",
    "short answer",
    "final answer",
    "expected answer",
    "ground truth",
    "label",
    "target",
)
BRIEF = Brief(
    "", instructions=r"Solve the problem. End with the final answer, as \boxed{...}.", domain="math"
)


def load(source: str, reading: Reading) -> TaskSet:
    if (name := reading.grader or "math") == "exact":
        raise InputError("For --grader exact, write classify: in place of math:.")
    grader = load_grader(name, reading)
    table = read_table(source, reading, ANSWERS, SUBJECTS, needs_label(name))
    if sum(bool(boxed(str(row.label))) for row in table.rows) > len(table.rows) / 2:  # solutions
        table.drop(
            lambda row: "" if boxed(str(row.label)) else "its label, unlike most, has no box."
        )
    table.relabel(lambda label: boxed(label) or label)
    tasks = task_set("math", source, table, reading, grader, BRIEF)
    if not reading.corpus:
        return tasks
    require_math()
    from metaharness.environments.math.corpus import open_corpus

    corpus = open_corpus(reading.corpus, [row.text for row in table.rows], reading.skip_bad_rows)
    return dataclasses.replace(
        tasks,
        corpus=corpus,
        sources=(*tasks.sources, *paths_of(reading.corpus)),
        fingerprint=digest(tasks.fingerprint, corpus.fingerprint),
        notes=(*tasks.notes, *corpus.notes),
    )
