"""The folder that a proposer sees. Of dev it holds the totals, and of test nothing."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from metaharness import storage
from metaharness.evaluation.measurement import Measurement, trace_path
from metaharness.harness.sources import shipped_folder
from metaharness.harness.trees import text_diff, write_folder
from metaharness.search.population import Population
from metaharness.search.records import Candidate, ranking
from metaharness.traces.reader import read_outcome
from metaharness.types import Files, Task

HYPOTHESIS = "HYPOTHESIS.md"
ERROR = "ERROR.md"
MOST_QUOTED_TASKS = 4  # a few worked examples are a prompt; more are a table of answers
PROMPTS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Workspace:
    """For the proposal of candidate `number`.

    It holds no time and no spend: a proposer that resumes must read what it read before, or its
    recorded replies would not apply.
    """

    def __init__(self, population: Population, number: int) -> None:
        self.population, self.number = population, number
        self.path = population.run.folder / "workspace"
        self.candidate = self.path / "candidate"
        self.parent = population.leader.number  # unless the proposer names another

    @property
    def records(self) -> Path:
        """Where the proposer's own trace or log goes, outside the workspace."""
        return self.population.folder(self.number)

    def reset(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.refresh()
        self.start_from(self.population.leader.number)

    def start_from(self, parent: int) -> None:
        self.parent = parent
        write_folder(self.candidate, self.population.harness(parent).files)

    def refresh(self) -> None:
        """Write all that is read only, and leave the proposer's edits alone."""
        history = {
            f"{number}/{name}": data
            for number, candidate in self.population.candidates.items()
            for name, data in self._entry(candidate).items()
        }
        write_folder(self.path / "history", history)
        for name in history:
            (self.path / "history" / name).chmod(0o444)
        self.write("TASK.md", self._task())
        self.write("REFERENCE.md", (shipped_folder() / "README.md").read_text(encoding="utf-8"))

    def write(self, name: str, text: str) -> None:
        (self.path / name).unlink(missing_ok=True)  # it could have become a link
        (self.path / name).write_text(text, encoding="utf-8")

    def _entry(self, candidate: Candidate) -> Files:
        population, number = self.population, candidate.number
        files = {HYPOTHESIS: f"{candidate.hypothesis}\n".encode()}
        if candidate.problem:
            return files | {ERROR: f"{candidate.problem}\n".encode()}
        harness, folder = population.harness(number).files, population.folder(number)
        if candidate.parent is not None:
            parent = population.harness(candidate.parent).files
            files["diff.patch"] = text_diff(parent, harness).encode()
        totals = {"train": _totals(candidate.train), "dev": _totals(candidate.dev)}
        files["result.json"] = storage.dumps({"parent": candidate.parent, **totals})
        parts = {
            "harness": harness,
            "memory": population.memory(number).files,
            "train": train_traces(folder, population.trace_names),
            "learning": {path.name: path.read_bytes() for path in folder.glob("learning/*.jsonl")},
        }
        return files | {f"{part}/{n}": d for part, own in parts.items() for n, d in own.items()}

    def _flips(self, candidate: Candidate) -> str:
        parent = None if candidate.parent is None else self.population.candidates[candidate.parent]
        if not (parent and parent.dev and candidate.dev):
            return "-"
        new = candidate.dev.by_task
        changes = [new[task] - score for task, score in parent.dev.by_task.items()]
        return f"{sum(c > 0 for c in changes)} better, {sum(c < 0 for c in changes)} worse"

    def _task(self) -> str:
        population, bench = self.population, self.population.run.bench
        ranked = ranking(population.candidates.values())
        return PROMPTS.get_template("TASK.md.j2").render(
            number=self.number,
            leader=population.leader.number,
            ranked=ranked,
            flips={each.number: self._flips(each) for each in ranked},
            unranked=[each for each in population.candidates.values() if each not in ranked],
            tasks=bench.task_set,
            splits=population.splits,
            models=bench.identities if bench.options.learn else bench.players,
            limits=bench.limits,
            options=bench.options,
            most_quoted=MOST_QUOTED_TASKS,
            guidance=population.guidance,
        )


def train_traces(folder: Path, tasks: Mapping[str, Task]) -> Files:
    """Raw traces, with an index."""
    files, index = {}, ["file\tscore\tstop\tturns\ttokens\tgroup"]
    for name, task in tasks.items():
        path = trace_path(folder, task, 0)
        if outcome := read_outcome(path):
            files[name] = path.read_bytes()
            cells = (
                name,
                outcome.score,
                outcome.stop,
                outcome.turns,
                outcome.usage.tokens,
                task.group,
            )
            index.append("\t".join(map(str, cells)))
    return files | {"index.tsv": "".join(f"{line}\n" for line in index).encode()}


def _totals(found: Measurement | None) -> Any:
    names = "planned", "scored", "errored", "score", "episode", "stops"
    return found and msgspec.to_builtins({name: getattr(found, name) for name in names})
