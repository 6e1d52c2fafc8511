"""The search loop: measure the baseline, then propose and race, then ask the test split."""

from metaharness.core.errors import log
from metaharness.episode.ledger import Amount
from metaharness.run.results import Ending
from metaharness.run.run import Run
from metaharness.search.accounts import Accounts
from metaharness.search.lineage import Lineage
from metaharness.search.origin import find_origin
from metaharness.search.planning import SearchPlan
from metaharness.search.population import Population, SearchTasks
from metaharness.search.proposing import prepare_round, propose_round, require_clean, require_hope
from metaharness.search.races import Races
from metaharness.search.records import SearchResult
from metaharness.search.result import conclude_search
from metaharness.search.verdict import FinalTest


async def run_search(run: Run, plan: SearchPlan, lineage: Lineage) -> SearchResult:
    tasks = SearchTasks(plan.splits.train, plan.played, plan.splits.dev)
    population = Population(run, tasks, plan.memory, lineage, plan.strategy, plan.bounds)
    accounts = Accounts(population, plan.passes[1], plan.quote.counted)
    races, ending = Races(population, accounts), Ending()
    test = FinalTest(run, plan.splits, population, races)

    # A new search's one round is its baseline.
    rounds = population.restore() or [_begin(run, plan, population)]
    with ending.caught():
        await run.scheduler.collect()  # a batch that is left holds its worst case of the budget
        await races.race(await races.resume(rounds))

        # Each round, proposers edit the leader, and their candidates race on dev.
        while len(population.candidates) <= plan.strategy.iterations:
            seats = races.seats(plan.quote.proposal)
            require_clean(population, plan.baseline)
            await prepare_round(population, leader := races.leader)
            funds = accounts.funds(leader)
            proposals = await propose_round(population, leader, plan.proposer, funds, seats)
            await races.race(races.enter(numbers := population.add_round(proposals)))
            require_hope(population, before=numbers[0] - 1)

    # A final names the winner. With what was kept back, it meets the baseline on test.
    run.ledger.held, best = Amount(), races.leader
    can_end = races.resumed and races.racing.begun
    if can_end and ending.reason in ("complete", "exhausted", "budget"):
        with ending.caught():
            if best := await races.finish():
                await test.judge(best)
    return conclude_search(population, best, races.racing.saved, test, ending)


def _begin(run: Run, plan: SearchPlan, population: Population) -> list[int]:
    repo, task_set = population.lineage.repo, run.setup.task_set
    origin = find_origin(plan.source, plan.baseline.files, repo, task_set, plan.splits)
    if origin.continues:
        log.info(f"It continues {origin.continues}. Earlier hypotheses: {len(origin.earlier)}.")
    if origin.exposed:
        log.warning(
            f"The proposer of {origin.exposed} could have read the held-out tasks, so the verdict "
            "will be unsealed. Only new dev and test tasks can mend that."
        )
    return population.add_baseline(plan.title, plan.baseline, origin)
