"""The candidates of one search: kept on disk and in git, and measured on the same tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from metaharness import storage
from metaharness.environments.overlap import original
from metaharness.errors import InputError
from metaharness.evaluation.bench import Bench
from metaharness.evaluation.folder import Run
from metaharness.evaluation.learning import Learner, keep_snapshot, snapshot_folder
from metaharness.evaluation.measurement import measure
from metaharness.evaluation.playing import play
from metaharness.evaluation.progress import progress_bar
from metaharness.evaluation.splits import in_split, sample, split_by_hash
from metaharness.harness.sources import Harness, Tree
from metaharness.harness.trees import read_folder, write_folder
from metaharness.search.lineage import Lineage
from metaharness.search.records import Candidate, leader_of
from metaharness.types import Task

TRAIN_TRACES = 20  # a candidate, unless the user sets another number
RECORD = "candidate.json"


@dataclass(frozen=True)
class Splits:
    train: Sequence[Task]  # all of it, in the order of arrival
    played: Sequence[Task]  # the first of those, which each candidate plays
    dev: Sequence[Task]
    test: Sequence[Task]


def choose_splits(bench: Bench, needs_traces: bool) -> Splits:
    options, tasks = bench.options, split_by_hash(bench.task_set.tasks)
    train = sample(in_split(tasks, "train"), None, options.seed)
    dev, test = (
        sample(in_split(tasks, s), options.size_of(s), options.seed) for s in ("dev", "test")
    )
    distinct = [len({original(task.id) for task in split}) for split in (dev, test)]
    if len(train) < max(options.learn, 1) or min(distinct) < 2:
        raise InputError(
            f"A search needs at least {max(options.learn, 1)} train, 2 dev and 2 test tasks, and "
            f"has {len(train)}, {distinct[0]} and {distinct[1]}. Give it more tasks."
        )
    traces = (options.size_of("train") or TRAIN_TRACES) if needs_traces else 0
    return Splits(train, train[: max(traces, options.learn)], dev, test)


def candidate_folder(run_folder: Path, number: int) -> Path:
    return run_folder / "candidates" / str(number)


class Population:
    def __init__(
        self, run: Run, splits: Splits, first_memory: Tree, lineage: Lineage, guidance: str
    ) -> None:
        self.run, self.splits, self.first_memory, self.lineage = run, splits, first_memory, lineage
        self.guidance = guidance  # the user's, for the proposer
        self.candidates: dict[int, Candidate] = {}
        self._goals: dict[str, str] = {}

    @property
    def leader(self) -> Candidate:
        return leader_of(self.candidates)

    def folder(self, number: int) -> Path:
        return candidate_folder(self.run.folder, number)

    def harness(self, number: int) -> Harness:
        return Harness(read_folder(self.folder(number) / "harness"))

    def memory(self, number: int) -> Tree:
        hash = self.candidates[number].memory
        return Tree(read_folder(snapshot_folder(self.run.folder, hash))) if hash else Tree()

    async def goal(self, task: Task) -> str:
        if task.id not in self._goals:
            async with self.run.bench.task_set.open(task) as environment:
                self._goals[task.id] = environment.brief.goal
        return self._goals[task.id]

    def restore(self) -> None:
        """Take up what an earlier command left. Git is written again from these files."""
        while (path := self.folder(len(self.candidates)) / RECORD).exists():
            self._enter(storage.load(path, Candidate))

    def add(self, candidate: Candidate, harness: Harness | None) -> None:
        if harness:
            write_folder(self.folder(candidate.number) / "harness", harness.files)
        self._enter(candidate)

    async def measure(self, number: int) -> None:
        """Let a candidate learn from train, then score it on dev. What is done already is kept."""
        run, splits, folder = self.run, self.splits, self.folder(number)
        paid, played = run.bench.options.learn, splits.played
        learner = Learner(run, self.harness(number), self.first_memory, folder)
        try:
            await learner.withhold(played)
            await learner.store_examples(splits.train[len(played) :])
            await learner.play(played[:paid], f"candidate {number}, learning", paid=True)
            await learner.play(played[paid:], f"candidate {number}, train", paid=False)
            learner.warn()
            keep_snapshot(run, learner.memory)
            memory = learner.memory.hash if learner.memory.files else ""
            self._update(replace(self.candidates[number], memory=memory))
            await self._play(number, splits.dev)
        finally:
            train = measure(folder, played, 1) if played else None
            dev = measure(folder, splits.dev, run.bench.options.repeats)
            self._update(replace(self.candidates[number], train=train, dev=dev))

    async def measure_test(self, number: int) -> None:
        try:
            await self._play(number, self.splits.test)
        finally:
            test = measure(self.folder(number), self.splits.test, self.run.bench.options.repeats)
            self._update(replace(self.candidates[number], test=test))

    @property
    def trace_names(self) -> dict[str, Task]:
        """The played train tasks, under the short file name that each has for every candidate."""
        return {f"{n:03}.jsonl": task for n, task in enumerate(self.splits.played, 1)}

    async def _play(self, number: int, tasks: Sequence[Task]) -> None:
        run, repeats = self.run, self.run.bench.options.repeats
        harness, memory = self.harness(number), self.memory(number)
        title = f"candidate {number}, {tasks[0].split}"
        with progress_bar(title, len(tasks) * repeats, run.ledger) as bar:
            await play(run, harness, memory, tasks, self.folder(number), bar, repeats)

    def _enter(self, candidate: Candidate) -> None:
        if candidate.status != "invalid":
            parent = None if candidate.parent is None else self.candidates[candidate.parent]
            candidate = self.lineage.commit(candidate, self.harness(candidate.number).files, parent)
        self._update(candidate)

    def _update(self, candidate: Candidate) -> None:
        number = candidate.number
        self.candidates[number] = candidate
        storage.save(self.folder(number) / RECORD, candidate)
        if candidate.memory:
            self.lineage.keep_memory(number, self.memory(number).files)
        if candidate.commit:
            self.lineage.annotate(candidate)
