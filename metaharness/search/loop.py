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
            run.ledger.held = _cost_of_verdict(population)
    run.ledger.held = Amount()
    best = population.leader
    if best.number and ending.reason in ("complete", "exhausted", "budget"):
        log_look(run.bench.task_set, run.id, best.commit, run.folder)
        with ending.caught():
            for number in (0, best.number):
                await population.measure_test(number)
                if (test := candidates[number].test) and test.errored:
                    raise MachineError(f"Test episodes errored: {test.failures['errored']}")
    return ending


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


def _cost_of_verdict(population: Population) -> Amount:
    """What to keep back for the baseline and the leader to play test."""
    total = Amount()
    episodes = len(population.splits.test) * population.run.bench.options.repeats
    baseline = population.candidates[0]
    played = baseline.test.scored if baseline.test else 0  # in the verdict of an earlier command
    for candidate, left in ((baseline, episodes - played), (population.leader, episodes)):
        if candidate.dev and (cost := candidate.dev.episode):
            total += Amount(cost.usd or 0, cost.tokens, cost.calls) * (left * RESERVE_MARGIN)
    return total


def _progress(candidate: Candidate, leader: Candidate) -> str:
    dev = candidate.dev
    if candidate.status != "ranked" or not (dev and dev.score and dev.episode):
        return f"Candidate {candidate.number} is {candidate.status}. {candidate.problem}".strip()
    return (
        f"Candidate {candidate.number}: dev {dev.score.mean:.1%}, {dev.episode.tokens:,.0f} tokens "
        f"an episode{', leads' if candidate is leader else ''}. {candidate.title}"
    )
