"""`search`: checks its input, runs the loop and states the result."""

import asyncio
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import git

from metaharness import storage
from metaharness.calls.ledger import Amount
from metaharness.errors import InputError
from metaharness.evaluation.bench import Bench, open_bench
from metaharness.evaluation.evaluate import RESULT
from metaharness.evaluation.folder import fixed_settings, open_run
from metaharness.evaluation.looks import count_looks
from metaharness.evaluation.measurement import Measurement
from metaharness.evaluation.provenance import count_seen
from metaharness.evaluation.rehearsal import Estimate, estimate, rehearse
from metaharness.evaluation.splits import split_by_hash
from metaharness.evaluation.statistics import paired_gain
from metaharness.evaluation.stopping import Ending, spend_of
from metaharness.harness.repository import find_repository
from metaharness.harness.sources import Harness, Tree, load_harness, named
from metaharness.options import ITERATIONS, Options
from metaharness.search.lineage import Lineage, check_name
from metaharness.search.loop import RESERVE_MARGIN, run_search
from metaharness.search.population import Population, Splits, choose_splits
from metaharness.search.proposers import load_proposer, model_of
from metaharness.search.proposers.protocol import Proposer
from metaharness.search.records import Candidate, Contender, SearchResult
from metaharness.traces.reader import read_outcome

log = logging.getLogger("metaharness")


@dataclass(frozen=True)
class _Plan:
    baseline: Harness
    memory: Tree
    proposer: Proposer
    splits: Splits
    episode: Amount  # a guess at one episode's cost
    repeats: int

    def episodes(self, iterations: int) -> int:
        each = len(self.splits.played) + len(self.splits.dev) * self.repeats
        return each * (iterations + 1) + 2 * len(self.splits.test) * self.repeats


def search(
    harness: str,
    tasks: str,
    model: str,
    proposer: str,
    options: Options = Options(),
    *,
    name: str | None = None,
    iterations: int = ITERATIONS,
    guidance: str = "",
    repository: Path | None = None,
) -> SearchResult:
    """Search for a better harness. Calling it again with the same arguments resumes the search.

    Commits go to `repository`, else to the working folder's, else to one in the run's folder.
    """

    async def main() -> SearchResult:
        async with open_bench(tasks, model, options, proposer=model_of(proposer)) as bench:
            plan = await _plan(bench, harness, proposer, iterations)
            settings = fixed_settings(bench, plan.baseline, plan.memory, name=name)
            # A search can change proposers, but not to or from `knobs`, which plays no train task.
            settings["proposer"] = (
                "a model, a command or manual" if plan.proposer.reads_traces else "knobs"
            )
            with open_run(bench, "search", settings, name or "", plan.proposer.name) as run:
                repo = _repository(repository, run.folder)
                lineage = Lineage(repo, name or f"search-{run.id[:6]}", run.id)
                population = Population(run, plan.splits, plan.memory, lineage, guidance)
                _announce(population, plan)
                title = f"Baseline: {Path(harness).name}"
                ending = await run_search(
                    population, plan.baseline, title, plan.proposer, iterations
                )
                result = _result(population, ending)
                storage.save(run.folder / RESULT, result)
                lineage.result = result
                lineage.annotate(population.candidates[0])
                return result

    if name is not None:
        check_name(name)
    if repository and not find_repository(repository):
        raise InputError(
            f"--repository {repository} is not a git repository. Run `git init` there."
        )
    return asyncio.run(main())


def estimate_search(
    harness: str,
    tasks: str,
    model: str,
    proposer: str,
    options: Options = Options(),
    *,
    iterations: int = ITERATIONS,
) -> Estimate:
    """Check everything that `search` would, and guess its cost. Nothing is spent or written."""

    async def main() -> Estimate:
        async with open_bench(tasks, model, options, proposer=model_of(proposer)) as bench:
            plan = await _plan(bench, harness, proposer, iterations)
            return estimate(bench, plan.episode, plan.episodes(iterations))

    return asyncio.run(main())


async def _plan(bench: Bench, name: str, proposer_name: str, iterations: int) -> _Plan:
    if iterations < 0:
        raise InputError(f"--iterations must be 0 or more, not {iterations}.")
    baseline, memory = load_harness(name, bench.options.memory)
    proposer = load_proposer(proposer_name, bench, baseline)
    splits = choose_splits(bench, proposer.reads_traces)
    count_seen(memory.files, bench.task_set, split_by_hash(bench.task_set.tasks))
    if proposer.reads_traces:  # and so may write Python
        try:
            await bench.sandbox.check()
        except InputError as error:
            log.warning(f"Proposals that hold Python will be turned down. {error}")
    with named(name):
        episode = await rehearse(bench, baseline, memory, splits.train, "baseline")
    return _Plan(baseline, memory, proposer, splits, episode, bench.options.repeats)


def _repository(chosen: Path | None, run_folder: Path) -> git.Repo:
    own = run_folder if (run_folder / ".git").exists() else None
    return find_repository(chosen or own or Path.cwd()) or git.Repo.init(run_folder)


def _announce(population: Population, plan: _Plan) -> None:
    run, splits = population.run, plan.splits
    log.info(
        f"Search {population.lineage.name}, in {run.folder}. Each candidate plays "
        f"{len(splits.played)} train and {len(splits.dev)} dev tasks; "
        f"{len(splits.test)} test tasks give the verdict."
    )
    if plan.proposer.caveat:
        log.info(plan.proposer.caveat)
    if option := (plan.episode * plan.episodes(1) * RESERVE_MARGIN).over(run.ledger.cap):
        log.warning(
            f"{option} may not cover the baseline, one candidate and the verdict: about "
            f"{plan.episodes(1)} episodes. --dry-run shows the estimate."
        )


def _result(population: Population, ending: Ending) -> SearchResult:
    run, lineage, candidates = population.run, population.lineage, population.candidates
    baseline, best = candidates[0], population.leader
    gain = None
    if (
        best.number
        and baseline.test
        and best.test
        and baseline.test.complete
        and best.test.complete
    ):
        gain = paired_gain(baseline.test.by_task, best.test.by_task)

    def score(found: Measurement | None) -> float | None:
        return found.score.mean if found and found.complete and found.score else None

    def contender(each: Candidate) -> Contender:
        tag = lineage.tag(each.number)
        return Contender(each.number, tag, each.commit, score(each.dev), score(each.test))

    invalid = sum(each.status == "invalid" for each in candidates.values())
    traces = run.folder.glob("candidates/**/episodes/*/*.jsonl")
    return SearchResult(
        name=lineage.name,
        baseline=contender(baseline),
        best=contender(best),
        verdict=gain.verdict if gain else "inconclusive",
        gain=gain.mean if gain else None,
        gain_ci_low=gain.low if gain else None,
        gain_ci_high=gain.high if gain else None,
        test_looks=count_looks(run.bench.task_set),
        candidates=len(candidates) - 1 - invalid,
        invalid=invalid,
        episodes=sum(read_outcome(path) is not None for path in traces),
        stop_reason=ending.reason,
        stop_detail=ending.detail,
        run_dir=str(run.folder),
        repository=os.path.relpath(lineage.folder),
        **spend_of(run.ledger),
    )
