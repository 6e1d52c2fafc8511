"""The folder that a proposer sees. Of dev it holds the totals, and of test nothing."""

import re
import shutil
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from metaharness.core import storage
from metaharness.core.errors import InputError
from metaharness.core.types import Files, Reply, Request, is_executable
from metaharness.episode.caller import Caller
from metaharness.harness.sources import shipped_folder
from metaharness.harness.trees import text_diff, write_folder
from metaharness.run.measurement import Measurement
from metaharness.run.setup import PROPOSER
from metaharness.search.accounts import PROPOSER_REPLIES, Funds
from metaharness.search.coaching import coach
from metaharness.search.evidence import evidence_of
from metaharness.search.objective import frontier
from metaharness.search.population import Population
from metaharness.search.prompting import PROMPTS
from metaharness.search.records import Candidate, Origin, standings
from metaharness.search.seal import MOST_QUOTED
from metaharness.traces.events import Start
from metaharness.traces.reader import read_trace
from metaharness.traces.writer import TraceWriter

HYPOTHESIS = "HYPOTHESIS.md"
ERROR = "ERROR.md"
ASKED = "played"  # train traces that the proposer asked for
GIVEN = "TASK.md", "REFERENCE.md", "EARLIER.md", "history"
_LINK = re.compile(
    r"\[([^]]*)\]\(\.\./docs/[^)]*\)"
)  # to the manual, which a proposer cannot reach


class GaveUp(Exception):
    """The proposer stopped without a proposal. Nothing in the workspace is committed."""


class Workspace:
    """For one proposal of a round. `seat` counts those before it.

    A proposer that resumes must read what it read before, or its recorded replies would not apply.
    So it holds no time, and what it is given is not written again.
    """

    def __init__(
        self, population: Population, leader: int, seat: int, funds: Funds | None = None
    ) -> None:
        self.population, self.leader, self.seat, self.funds = population, leader, seat, funds
        self.number = len(population.candidates) + seat
        self.path = population.run.folder / (f"workspace-{seat + 1}" if seat else "workspace")
        self.candidate = self.path / "candidate"
        self.parents = [leader]  # unless the proposer names others
        self.records = population.folder(self.number)  # for the proposer's own trace or log

    async def ask(self, request: Request) -> Reply:
        """Call the proposer's model."""
        caller, trace = self._calls
        return (await caller.ask(request, trace)).reply

    @property
    def first_request(self) -> Request | None:
        """The one with which a model began this proposal, before a resume."""
        with suppress(InputError, OSError):
            for first in read_trace(self.records / "proposer.jsonl").requests()[:1]:
                if first.tools and first.messages[-1].content == self.task():
                    return first
        return None

    @cached_property
    def _calls(self) -> tuple[Caller, TraceWriter]:
        run, trace = self.population.run, TraceWriter(self.records / "proposer.jsonl")
        trace.write(Start())
        seed = run.setup.options.seed + self.number
        replies = self.records / PROPOSER_REPLIES
        return run.scheduler.caller(replies, [PROPOSER], seed), trace

    def reset(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.refresh()
        self.start_from(self.leader)

    def restart(self) -> None:
        """Undo the proposer's own work. What it has read stays, even from another release."""
        if not (self.path / "TASK.md").is_file():
            return self.reset()
        for path in (each for each in self.path.iterdir() if each.name not in GIVEN):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        return self.start_from(self.leader)

    def start_from(self, parent: int) -> None:
        self.parents = [parent]
        write_folder(self.candidate, self.population.harness(parent).files)

    def refresh(self) -> None:
        """Write all that is read only, and leave the proposer's edits alone."""
        history = {
            f"{number}/{name}": data
            for number, candidate in self.population.candidates.items()
            for name, data in self._entry(candidate).items()
        }
        write_folder(self.path / "history", history)
        for name, data in history.items():  # a copy of a script can still be run
            (self.path / "history" / name).chmod(0o555 if is_executable(data) else 0o444)
        self.write("TASK.md", self._task())
        if earlier := self._origin.earlier:
            parts = (f"# {e.name}\n\n{e.hypothesis}\n\nOn dev: {e.outcome}\n" for e in earlier)
            self.write("EARLIER.md", "\n".join(parts))
        reference = (shipped_folder() / "README.md").read_text(encoding="utf-8")
        self.write("REFERENCE.md", _LINK.sub(r"\1", reference))

    @property
    def _origin(self) -> Origin:
        return self.population.candidates[0].origin or Origin()

    def write(self, name: str, text: str) -> None:
        (self.path / name).unlink(missing_ok=True)  # it could have become a link
        (self.path / name).write_text(text, encoding="utf-8")

    def _entry(self, candidate: Candidate) -> Files:
        population, number = self.population, candidate.number
        files = {HYPOTHESIS: f"{candidate.hypothesis}\n".encode()}
        if candidate.problem:
            return files | {ERROR: f"{candidate.problem}\n".encode()}
        harness = population.harness(number).files
        if candidate.parent is not None:
            parent = population.harness(candidate.parent).files
            files["diff.patch"] = text_diff(parent, harness).encode()
        totals = {"train": _totals(candidate.train), "dev": _totals(candidate.dev)}
        result = {"parents": candidate.parents, "race": candidate.race, **totals}
        files["result.json"] = storage.dumps(result)
        files |= {f"harness/{name}": data for name, data in harness.items()}
        return files | evidence_of(population, number)

    def task(self) -> str:
        """As it was written, if that is still there."""
        path = self.path / "TASK.md"
        is_own = path.is_file() and not path.is_symlink()
        return path.read_text(encoding="utf-8", errors="replace") if is_own else self._task()

    def traces_of(self, number: int) -> str:
        """The folder of a candidate's train traces."""
        asked = f"{ASKED}/{number}"
        return asked if (self.path / asked).is_dir() else f"history/{number}/train"

    def _task(self) -> str:
        population, setup = self.population, self.population.run.setup
        candidates = population.candidates
        return PROMPTS.get_template("TASK.md.j2").render(
            number=self.number,
            leader=self.leader,
            candidates=candidates.values(),
            earlier=self._origin.earlier,
            frontier=[each.number for each in frontier(standings(candidates.values()))],
            coaching=coach(population, self.leader, self.seat),
            strategy=population.strategy,
            tasks=setup.task_set,
            program=population.harness(self.leader).blueprint.settings.program.command,
            agent=population.harness(self.leader).blueprint.agent,
            splits=population.splits,
            models=setup.identities if setup.options.learn else setup.players,
            others=[model.identity for model in setup.others],
            limits=setup.limits,
            options=setup.options,
            most_quoted=MOST_QUOTED,
            bounds=population.bounds,
            funds=self.funds,
            may_quote=population.may_quote,
        )


def _totals(found: Measurement | None) -> Any:
    """A race picks its episodes, so the means of one that ended early would mislead."""
    if found is None:
        return None
    names = ["planned", "scored", "errored", "stops"]
    if found.complete:
        names += ["episode", "score"]
    return msgspec.to_builtins({name: getattr(found, name) for name in names})
