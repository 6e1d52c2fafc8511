"""One round of proposing: each proposer writes, and gets each error back to fix."""

import time

from msgspec.structs import replace

from metaharness.core import storage, syncing
from metaharness.core.errors import BrokenHarness, Exhausted, Futile, MachineError, log
from metaharness.core.types import Record
from metaharness.harness.sources import Harness
from metaharness.run.rollouts import together
from metaharness.search.accounts import Funds, proposal_cost
from metaharness.search.evidence import summarise
from metaharness.search.population import Population, Proposal
from metaharness.search.practice import play_train
from metaharness.search.proposers import LoadedProposer
from metaharness.search.records import Candidate
from metaharness.search.validation import accept, read_hypothesis
from metaharness.search.workspace import ERROR, HYPOTHESIS, GaveUp, Workspace

DRAFT = "draft.json"
FUTILE = 3  # proposals


class Draft(Record, frozen=True):
    """On disk, so that a proposal that was paid for is not asked for again."""

    seat: int
    parents: list[int]
    problems: tuple[str, ...] = ()
    written: bool = False
    confined: bool | None = None  # in every attempt
    guidance: str | None = None
    funds: Funds | None = None  # as the proposer was first told


async def prepare_round(population: Population, leader: int) -> None:
    """What the proposers will read."""
    try:
        await play_train(population, leader)
    except MachineError as error:  # they read the episodes that there are
        log.warning(f"Candidate {leader}, on train: {error}")
    if population.strategy.evidence == "summaries":
        await summarise(population)


async def propose_round(
    population: Population, leader: int, proposer: LoadedProposer, funds: Funds, affordable: int
) -> list[Proposal]:
    strategy = population.strategy

    async def seated(seat: int) -> Proposal | None:
        try:
            return await _propose(Workspace(population, leader, seat, funds), proposer)
        except Exhausted:
            (population.folder(numbers[seat]) / DRAFT).unlink()
            if seat == 0:
                raise
            return None

    numbers = range(len(population.candidates), strategy.iterations + 1)
    begun = sum((population.folder(number) / DRAFT).exists() for number in numbers)
    seats = min(max(affordable, begun), len(numbers))  # no draft is thrown away
    proposals: list[Proposal] = []
    firsts: dict[str, int] = {}
    for candidate, harness in filter(None, await together([*map(seated, range(seats))])):
        if harness and firsts.setdefault(harness.hash, candidate.number) != candidate.number:
            problem = f"It is the same as candidate {firsts[harness.hash]}."
            candidate, harness = replace(candidate, problem=problem), None
        cost = proposal_cost(population.folder(candidate.number))
        proposals.append((replace(candidate, proposal=cost), harness))
    return proposals


async def _propose(workspace: Workspace, proposer: LoadedProposer) -> Proposal:
    path, guidance = workspace.records / DRAFT, workspace.population.strategy.guidance

    def saved(draft: Draft) -> Draft:
        storage.save(path, draft)
        return draft

    if draft := storage.load(path, Draft) if path.exists() else None:
        workspace.funds = draft.funds
    if draft and draft.seat == workspace.seat and workspace.path.exists():
        workspace.parents = draft.parents
        if not draft.written and proposer.replays:
            # All its attempts are replayed, so that each finds the files as it found them before.
            draft = replace(draft, problems=())
        if draft.guidance not in (None, guidance):
            workspace.refresh()
            draft = saved(replace(draft, guidance=guidance))
    else:
        workspace.reset()
        draft = Draft(workspace.seat, workspace.parents, confined=True, guidance=guidance)
        draft = saved(replace(draft, funds=workspace.funds))
    while len(draft.problems) < proposer.attempts:
        try:
            if not draft.written:
                draft = saved(replace(draft, confined=proposer.confined and draft.confined))
                await proposer.write(workspace, draft.problems[-1] if draft.problems else None)
                syncing.now(workspace.path / HYPOTHESIS)
                syncing.whole(workspace.candidate)
                draft = saved(replace(draft, parents=workspace.parents, written=True))
            candidate, harness = await accept(workspace, proposer.name)
            return replace(candidate, confined=draft.confined), harness
        except (BrokenHarness, GaveUp) as error:
            workspace.write(ERROR, f"{error}\n")
            draft = saved(replace(draft, problems=(*draft.problems, str(error)), written=False))
    hypothesis = read_hypothesis(workspace).strip().lstrip("# ") or "No hypothesis was written."
    who, problem = (proposer.name, int(time.time())), draft.problems[-1]
    return Candidate(
        workspace.number, draft.parents[0], hypothesis, *who, problem, confined=draft.confined
    ), None


def require_hope(population: Population, before: int) -> None:
    """Stop once, when the first proposals have all been turned down for one reason."""
    proposed = [each for each in population.candidates.values() if each.number]
    problem, *others = {each.problem for each in proposed}
    if problem and not others and before < FUTILE <= len(proposed) < population.strategy.iterations:
        raise Futile(
            f"The first {len(proposed)} proposals were all turned down for one reason. {problem} "
            "The same command asks for the rest."
        )


def require_clean(population: Population, baseline: Harness) -> None:
    """The first release took a harness's whole folder."""
    if names := sorted(population.harness(0).files.keys() - baseline.files.keys()):
        raise Exhausted(
            f"This search's baseline and tags hold {', '.join(names[:10])}, which git ignores or "
            "the tasks come from, or which may be secret, so no further proposer is shown it. Do "
            "not push its tags. To go on, promote its winner and search from that, with another "
            "--name."
        )
