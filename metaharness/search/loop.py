"""The search loop: measure the baseline, then propose and measure, then ask the test split."""

import logging
import time

from metaharness.calls.ledger import Amount
from metaharness.errors import MachineError, Unavailable
from metaharness.evaluation.looks import log_look
from metaharness.evaluation.stopping import Ending
from metaharness.harness.sources import Harness
from metaharness.search.population import Population
from metaharness.search.proposers.protocol import Exhausted, Proposer
from metaharness.search.proposing import propose
from metaharness.search.records import Candidate

log = logging.getLogger("metaharness")

RESERVE_MARGIN = 1.25  # test episodes may cost more than dev's did


async def run_search(
    population: Population, baseline: Harness, title: str, proposer: Proposer, iterations: int
) -> Ending:
    run, candidates, ending = population.run, population.candidates, Ending()
    population.restore()
    if not candidates:
        population.add(Candidate(0, None, title, "user", int(time.time())), baseline)
    with ending.caught():
        for number in range(max(iterations + 1, len(candidates))):
            if number not in candidates:
                run.ledger.require(Amount(calls=1), "another candidate")
                try:
                    population.add(*await propose(population, number, proposer))
                except Exhausted as end:
                    ending.reason, ending.detail = "exhausted", str(end)
                    break
            if candidates[number].unfinished:
                await _measure(population, number)
            log.info(_progress(candidates[number], population.leader))
            # The next leader may be another, so all of the leader's test is kept back.
            verdict = _test_cost(population, 0) + _test_cost(
                population, population.leader.number, whole=True
            )
            run.ledger.held = verdict * RESERVE_MARGIN + run.ledger.dearest_call
    run.ledger.held = Amount()
    best = population.leader
    if best.number and ending.reason in ("complete", "exhausted", "budget"):
        with ending.caught():
            await _play_test(population, best)
    return ending


async def _play_test(population: Population, best: Candidate) -> None:
    """Test is unsealed only if the budget should last to its end."""
    run = population.run
    cost = _test_cost(population, 0) + _test_cost(population, best.number)
    if cost.calls:
        run.ledger.require(cost, f"the verdict (about {cost.tokens:,.0f} tokens)")
    log_look(run.bench.task_set, population.splits.test, run.id, best.commit, run.folder)
    for number in (0, best.number):
        await population.measure_test(number)
        if (test := population.candidates[number].test) and test.errored:
            raise MachineError(f"Test episodes errored: {test.failures['errored']}")


async def _measure(population: Population, number: int) -> None:
    """An outage stops the search. A fault that one candidate meets only leaves it unranked."""
    try:
        await population.measure(number)
        candidate = population.candidates[number]
        for found in filter(None, (candidate.dev, candidate.train)):
            if found.errored:
                error = Unavailable if found.provider_errors else MachineError
                raise error(f"{found.errored} episodes errored: {found.failures['errored']}")
    except MachineError as error:
        if number == 0:
            raise
        log.warning(f"Candidate {number}: {error}")


def _test_cost(population: Population, number: int, whole: bool = False) -> Amount:
    """What a candidate's test episodes should cost, by its dev: those left to play, or all."""
    candidate = population.candidates[number]
    cost = candidate.dev and candidate.dev.episode
    assert cost
    left = len(population.splits.test) * population.run.bench.options.repeats
    left -= candidate.test.scored if candidate.test and not whole else 0
    return Amount(cost.usd or 0, cost.tokens, cost.calls) * left


def _progress(candidate: Candidate, leader: Candidate) -> str:
    dev = candidate.dev
    if candidate.status != "ranked" or not (dev and dev.score and dev.episode):
        return f"Candidate {candidate.number} is {candidate.status}. {candidate.problem}".strip()
    return (
        f"Candidate {candidate.number}: dev {dev.score.mean:.1%}, {dev.episode.tokens:,.0f} tokens "
        f"an episode{', leads' if candidate is leader else ''}. {candidate.title}"
    )
