"""States what a search found, in its folder and in its tags."""

import os
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from metaharness.core.types import Task
from metaharness.run.measurement import (
    Measurement,
    caveats_of,
    episodes_of,
    failures_of,
    measure_episodes,
)
from metaharness.run.project import count_looks, looks_to_carry
from metaharness.run.results import Ending, store
from metaharness.run.statistics import Gain, detectable_gain, paired_gain
from metaharness.search.accounts import proposer_spend
from metaharness.search.objective import frontier
from metaharness.search.population import Population
from metaharness.search.records import Candidate, Contender, SearchResult, standings
from metaharness.search.verdict import FinalTest
from metaharness.traces.reader import read_outcome


def conclude_search(
    population: Population, number: int, saved: int, judged: FinalTest, ending: Ending
) -> SearchResult:
    run, lineage, candidates = judged.run, population.lineage, population.candidates.values()
    baseline, best = population.candidates[0], population.candidates[number]
    margin, test = population.strategy.margin, [task.id for task in judged.splits.test]
    before, after = _whole(baseline.test), None if judged.leaked else _whole(best.test)
    gain = paired_gain(before.by_task, after.by_task) if number and before and after else None
    invalid = sum(each.status == "invalid" for each in candidates)
    traces = run.folder.glob("candidates/**/episodes/*/*.jsonl")
    proposer = proposer_spend(run.folder)
    result = SearchResult(
        name=lineage.name,
        baseline=_contender(baseline, lineage.tag(0)),
        best=_contender(best, lineage.tag(number)),
        verdict=gain.verdict if gain else "inconclusive",
        gain=gain.mean if gain else None,
        gain_ci_low=gain.low if gain else None,
        gain_ci_high=gain.high if gain else None,
        detectable_gain=detectable_gain(test, run.setup.repeats),
        model_gains=_by_model(population, number, judged.splits.test) if gain else {},
        margin=margin,
        within_margin=gain.low >= -margin if gain and margin is not None else None,
        frontier=tuple(each.number for each in frontier(standings(candidates))),
        control=judged.control,
        leaked=judged.leaked,
        test_looks=count_looks(run.setup.task_set),
        candidates=len(candidates) - 1 - invalid,
        invalid=invalid,
        episodes=sum(read_outcome(path) is not None for path in traces),
        episodes_saved=saved,
        roles={role: model["model"] for role, model in run.setup.cast.items()},
        proposer_calls=int(proposer.calls),
        proposer_tokens=int(proposer.tokens),
        proposer_usd=proposer.usd if run.ledger.priced else None,
        repository=os.path.relpath(lineage.folder),
        **ending.fields(run.folder, run.ledger),
    )
    result = store(with_caveats(result, population.candidates, len(run.setup.model_names)))
    lineage.result = result
    lineage.looks = looks_to_carry(run.setup.task_set, judged.splits.test)
    for each in {0, number}:
        lineage.annotate(population.candidates[each])
    return result


def with_caveats(
    result: SearchResult, candidates: Mapping[int, Candidate], models: int
) -> SearchResult:
    """All that weakens a verdict is worded here, and shown wherever the verdict is."""
    best, said = result.best.number, []
    if result.leaked:
        said.append(
            f"Candidate {best} holds {result.leaked:,} held-out tasks, so it gets no verdict."
        )
    # A proposer reads what all the earlier ones wrote.
    exposed = [str(n) for n, each in candidates.items() if n <= best and not each.sealed]
    if best and (origin := candidates[0].origin) and origin.exposed:
        exposed.append(origin.exposed)
    if exposed:
        said.append(
            f"The verdict is unsealed: the proposer or the code of candidate {exposed[0]} was not "
            "confined, and could have read the held-out tasks."
        )
    sides = {"the baseline": candidates[0].test, f"candidate {best}": candidates[best].test}
    said += caveats_of({name: test for name, test in sides.items() if test and best}, models)
    if control := result.control:
        if not control.matched:
            said.append("At its most attempts, the control still cost less than the search.")
        if not control.varied:
            said.append("The control's attempts never differed, so it is no real rival.")
        if control.undecided:
            said.append(f"The control's judge named neither attempt {control.undecided} times.")
    return replace(result, sealed=not (exposed or result.leaked), caveats=tuple(said))


def _whole(found: Measurement | None) -> Measurement | None:
    return found if found and found.complete else None


def _contender(candidate: Candidate, tag: str) -> Contender:
    dev, test = _whole(candidate.dev), _whole(candidate.test)
    return Contender(
        candidate.number,
        tag,
        candidate.commit,
        dev_score=dev.score.mean if dev and dev.score else None,
        test_score=test.score.mean if test and test.score else None,
        test_episode=test.episode if test else None,
        test_failures=failures_of(test) if test else {},
        test_versions=test.versions if test else {},
    )


def _by_model(population: Population, best: int, test: Sequence[Task]) -> dict[str, Gain]:
    setup, gains = population.run.setup, {}
    episodes = episodes_of(test, setup.repeats)
    for policy, name in enumerate(setup.model_names) if setup.others else ():
        own = [episode for episode in episodes if setup.policy_of(*episode) == policy]
        scores = (measure_episodes(population.folder(n), own).by_task for n in (0, best))
        if gain := paired_gain(*scores):
            gains[name] = gain
    return gains
