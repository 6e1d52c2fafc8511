"""One round of proposing: the proposer writes, and gets each error back to fix."""

import time

from msgspec.structs import replace

from metaharness import storage
from metaharness.errors import BrokenHarness
from metaharness.harness.sources import Harness
from metaharness.search.population import Population
from metaharness.search.proposers.protocol import GaveUp, Proposer
from metaharness.search.records import Candidate
from metaharness.search.validation import accept, read_hypothesis
from metaharness.search.workspace import ERROR, Workspace
from metaharness.types import Record


class Round(Record, frozen=True):
    """On disk, so that a proposal that was paid for is not asked for again."""

    parent: int
    problems: tuple[str, ...] = ()
    written: bool = False


async def propose(
    population: Population, number: int, proposer: Proposer
) -> tuple[Candidate, Harness | None]:
    workspace = Workspace(population, number)
    path = workspace.records / "round.json"

    def saved(round: Round) -> Round:
        storage.save(path, round)
        return round

    if path.exists() and workspace.path.exists():
        round = storage.load(path, Round)
        workspace.parent = round.parent
        workspace.refresh()
    else:
        workspace.reset()
        round = saved(Round(workspace.parent))
    while len(round.problems) < proposer.attempts:
        try:
            if not round.written:
                await proposer.write(workspace, round.problems[-1] if round.problems else None)
                round = saved(replace(round, parent=workspace.parent, written=True))
            return await accept(workspace, proposer.name)
        except (BrokenHarness, GaveUp) as error:
            workspace.write(ERROR, f"{error}\n")
            round = saved(Round(round.parent, (*round.problems, str(error))))
    hypothesis = read_hypothesis(workspace).strip().lstrip("# ") or "No hypothesis was written."
    now, problem = int(time.time()), round.problems[-1]
    return Candidate(number, round.parent, hypothesis, proposer.name, now, problem), None
