"""Plays the test split, and keeps back what that will cost."""

from dataclasses import dataclass

from metaharness.calls.ledger import Amount
from metaharness.evaluation.looks import log_look
from metaharness.evaluation.measurement import episodes_of, measure
from metaharness.search import seal
from metaharness.search.control import resample
from metaharness.search.population import Population
from metaharness.search.racing import Racing
from metaharness.search.records import Candidate, Control
from metaharness.search.track import Track

RESERVE_MARGIN = 1.25  # test episodes may cost more than dev's did


def reserve(population: Population, racing: Racing) -> Amount:
    """The next leader may be another, so all of a leader's share is kept back."""
    baseline, leader = (population.candidates[number] for number in (0, racing.favourite))
    test = len(population.splits.test) * population.run.bench.repeats
    cost = _left_of_test(baseline, test) + _episode(leader) * (test + racing.owed)
    if population.strategy.control != "none":
        cost += _searched(population) + _episode(leader) * test
    return cost * RESERVE_MARGIN + population.run.ledger.dearest_call


@dataclass
class Judged:
    """Filled in as the verdict goes on, since a stop may cut it short."""

    leaked: int = 0
    control: Control | None = None


async def give(population: Population, track: Track, best: int, judged: Judged) -> None:
    """Test is unsealed only for a winner that does not quote it, and if the budget should last."""
    run, tasks, candidates = population.run, population.splits.test, population.candidates
    judged.leaked = _leaked(population, best)
    if judged.leaked:
        return
    episodes = episodes_of(tasks, run.bench.repeats)
    cost = sum((_left_of_test(candidates[n], len(episodes)) for n in (0, best)), Amount())
    if cost.calls:
        run.ledger.require(cost, f"the verdict (about {cost.tokens:,.0f} tokens)")
    log_look(run.bench.task_set, tasks, run.looker, candidates[best].commit, run.folder)
    try:
        await track.play([0, best], episodes)
    finally:
        for number in (0, best):
            population.update(
                number, test=measure(population.folder(number), tasks, run.bench.repeats)
            )
        judged.leaked = _leaked(population, best)  # the traces now show test's goals too
    if population.strategy.control != "none" and not judged.leaked:
        judged.control = await resample(population, track, best, _searched(population))


def _leaked(population: Population, best: int) -> int:
    baseline, winner = (population.harness(number).files for number in (0, best))
    task_set = population.run.bench.task_set
    return seal.leaked(baseline, winner, task_set, population.splits, population.folder(0))


def _searched(population: Population) -> Amount:
    """What had been spent when the latest round ended."""
    return [each.spent for each in population.candidates.values() if each.spent][-1]


def _episode(candidate: Candidate) -> Amount:
    cost = candidate.dev and candidate.dev.episode
    assert cost
    return Amount(cost.usd or 0, cost.tokens, cost.calls)


def _left_of_test(candidate: Candidate, episodes: int) -> Amount:
    return _episode(candidate) * (episodes - (candidate.test.scored if candidate.test else 0))
