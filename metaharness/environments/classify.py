"""`classify:PATH`: one text, one answer. `train` examples reach the harness through `learn`."""

from contextlib import nullcontext
from pathlib import Path

from metaharness.environments.overlap import name_rows
from metaharness.environments.rows import Row, read_splits
from metaharness.labels import fold
from metaharness.storage import digest
from metaharness.types import Brief, Grade, Observation, Task, TaskSet

MAX_TURNS = 8  # an answer ends the episode; the rest is room for meta-actions and rejections
FEW_LABELS = 5


class Question:
    def __init__(self, row: Row, labels: tuple[str, ...]) -> None:
        self._row, self._labels = row, labels
        self._answer: str | None = None
        usual = "Classify the input with one label." if labels else "Give the answer for the input."
        self.brief = Brief(
            row.text,
            Observation("", labels),
            instructions=row.instruction or usual,
            domain="classify",
            wants_answer=True,
        )

    async def step(self, action: str) -> Observation:
        self._answer = action
        return Observation("", done=True)

    async def grade(self) -> Grade:
        # Letter case can be the whole difference between two free answers, as in a formula.
        same = fold if self._labels else str.split
        right = self._answer is not None and same(self._answer) == same(self._row.label)
        return Grade(float(right), label=self._row.label)


def load(path: Path) -> TaskSet:
    splits = read_splits(path)
    rows, notes = name_rows(
        {split: [(" ".join(row.text.split()), row) for row in own] for split, own in splits.items()}
    )
    spellings = {fold(row.label): row.label for _, row in sorted(rows.values(), key=_by_label)}
    # Labels that seldom repeat, or that train lacks, are free answers: a list would give them away.
    in_train = {fold(row.label) for row in splits.get("train", ())} or spellings
    closed = len(spellings) <= max(min(len(rows) / 2, len(in_train) * 1.5), FEW_LABELS)
    labels = tuple(sorted(spellings.values())) if closed else ()
    sizes = ", ".join(f"{len(own)} {split}" for split, own in splits.items())
    kind = f"{len(labels)} labels" if closed else "free answers, matched exactly"
    return TaskSet(
        name="classify",
        tasks=[
            Task(id, split, spellings[fold(row.label)] if closed else "")
            for id, (split, row) in rows.items()
        ],
        open=lambda task: nullcontext(Question(rows[task.id][1], labels)),
        fingerprint=digest(rows),
        max_turns=MAX_TURNS,
        labelled=True,
        notes=(f"Read {path}: {sizes}; {kind}.", *notes),
    )


def _by_label(item: tuple[str, Row]) -> str:
    return item[1].label
