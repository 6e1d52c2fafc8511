"""The candidates of one search, kept on disk and in git."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from metaharness import storage
from metaharness.evaluation.folder import Run
from metaharness.evaluation.learning import snapshot_folder
from metaharness.harness.sources import Harness, Tree
from metaharness.harness.trees import read_folder, write_folder
from metaharness.options import Strategy
from metaharness.search.lineage import Lineage
from metaharness.search.records import Candidate
from metaharness.search.splits import Splits
from metaharness.types import Task

RECORD = "candidate.json"

Proposal = tuple[Candidate, Harness | None]  # an invalid one has no harness


def candidate_folder(run_folder: Path, number: int) -> Path:
    return run_folder / "candidates" / str(number)


class Population:
    def __init__(
        self, run: Run, splits: Splits, first_memory: Tree, lineage: Lineage, strategy: Strategy
    ) -> None:
        self.run, self.splits, self.first_memory = run, splits, first_memory
        self.lineage, self.strategy = lineage, strategy
        self.candidates: dict[int, Candidate] = {}
        self.trying = asyncio.Lock()  # proposers take turns at playing, as they share replies
        self._rounds = storage.Log(run.folder / "rounds.jsonl")
        self._goals: dict[str, str] = {}

    def folder(self, number: int) -> Path:
        return candidate_folder(self.run.folder, number)

    def harness(self, number: int) -> Harness:
        return Harness(read_folder(self.folder(number) / "harness"))

    def memory(self, number: int) -> Tree:
        return self.snapshot(self.candidates[number].memory)

    def snapshot(self, hash: str) -> Tree:
        return Tree(read_folder(snapshot_folder(self.run.folder, hash))) if hash else Tree()

    def ancestors(self, number: int) -> set[int]:
        """With the candidate itself."""
        return {number}.union(*map(self.ancestors, self.candidates[number].parents))

    async def goal(self, task: Task) -> str:
        if task.id not in self._goals:
            async with self.run.bench.task_set.open(task) as environment:
                self._goals[task.id] = environment.brief.goal
        return self._goals[task.id]

    def restore(self) -> list[list[int]]:
        """The rounds that an earlier command left. Git is written again from these files."""
        rounds = list(self._rounds.read(list[int]))
        for number in (number for numbers in rounds for number in numbers):
            self._enter(storage.load(self.folder(number) / RECORD, Candidate))
        return rounds

    def add_round(self, proposals: Sequence[Proposal]) -> list[int]:
        for candidate, harness in proposals:
            if harness:
                write_folder(self.folder(candidate.number) / "harness", harness.files)
            self._enter(candidate)
        numbers = [candidate.number for candidate, _ in proposals]
        self._rounds.append(numbers)
        return numbers

    def update(self, number: int, **changes: Any) -> None:
        if (candidate := replace(self.candidates[number], **changes)) != self.candidates[number]:
            self._save(candidate)

    def _enter(self, candidate: Candidate) -> None:
        if candidate.status != "invalid":
            parents = [self.candidates[number] for number in candidate.parents]
            files = self.harness(candidate.number).files
            candidate = self.lineage.commit(candidate, files, parents)
        self._save(candidate)

    def _save(self, candidate: Candidate) -> None:
        number = candidate.number
        self.candidates[number] = candidate
        storage.save(self.folder(number) / RECORD, candidate)
        if candidate.memory:
            self.lineage.keep_memory(number, self.memory(number).files)
        if candidate.commit:
            self.lineage.annotate(candidate)
