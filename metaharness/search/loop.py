"""The search loop: measure the baseline, then propose and race, then ask the test split."""

import logging
import time

from metaharness.calls.ledger import Amount
from metaharness.evaluation.progress import Pace
from metaharness.evaluation.stopping import Ending
from metaharness.harness.sources import Harness
from metaharness.search import verdict
from metaharness.search.population import Population
from metaharness.search.proposers.protocol import Exhausted, Proposer
from metaharness.search.proposing import propose_round
from metaharness.search.records import Candidate, SearchResult
from metaharness.search.result import result_of
from metaharness.search.track import Track

log = logging.getLogger("metaharness")


async def run_search(
    population: Population, baseline: Harness, title: str, proposer: Proposer
) -> SearchResult:
    ledger, strategy, candidates = population.run.ledger, population.strategy, population.candidates
    track, ending = Track(population), Ending()
    pace = Pace()
    first = Candidate(0, None, title, "user", int(time.time()))
    rounds = population.restore() or [population.add_round([(first, baseline)])]
    with ending.caught():
        while rounds or len(candidates) <= strategy.iterations:
            if rounds:
                numbers = rounds.pop(0)
            else:
                ledger.require(Amount(calls=1), "another candidate")
                try:
                    _require_clean(population, baseline)
                    proposals = await propose_round(population, track.racing.favourite, proposer)
                except Exhausted as end:
                    ending.reason, ending.detail = "exhausted", str(end)
                    break
                numbers = population.add_round(proposals)
            await track.race(numbers, retry=not rounds)
            for number in numbers:
                each = candidates[number]
                log.info(f"Candidate {number} ({each.title}): {each.outcome}")
            log.info(pace.after(len(candidates) - 1, strategy.iterations, ledger))
            ledger.held = verdict.reserve(population, track.racing)

    ledger.held = Amount()
    best, judged = track.racing.favourite, verdict.Judged()
    if track.racing.begun and not rounds and ending.reason in ("complete", "exhausted", "budget"):
        with ending.caught():
            await track.finish()
            if best := track.racing.best:
                await verdict.give(population, track, best, judged)
    return result_of(population, best, track.racing.saved, judged, ending)


def _require_clean(population: Population, baseline: Harness) -> None:
    """The first release took a harness's whole folder."""
    if names := sorted(population.harness(0).files.keys() - baseline.files.keys()):
        raise Exhausted(
            f"This search's baseline and tags hold {', '.join(names[:10])}, which git ignores or "
            "the tasks come from, so no further proposer is shown it. Do not push its tags. To go "
            "on, promote its winner and search from that, with another --name."
        )
