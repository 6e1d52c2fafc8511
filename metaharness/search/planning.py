"""Checks a search's input, and names what could keep it from an answer, before it spends."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from metaharness.core.errors import InputError, log
from metaharness.core.options import Strategy
from metaharness.core.types import Sampling, Task
from metaharness.environments.overlap import original
from metaharness.harness.sources import Harness, Tree, folder_of, load_harness, named
from metaharness.run.preflight import run_preflight
from metaharness.run.results import Estimate, is_dry
from metaharness.run.run import Run
from metaharness.run.setup import PROPOSER, Setup
from metaharness.run.snapshots import count_seen
from metaharness.run.spending import cap_of
from metaharness.run.splits import Splits, in_split, sample, with_dev
from metaharness.run.statistics import detectable_gain, sensitivity
from metaharness.search.accounts import RESERVE_MARGIN
from metaharness.search.bounds import Bounds, read_bounds
from metaharness.search.proposers import GivenProposer, LoadedProposer, load_proposer
from metaharness.search.seal import check_baseline
from metaharness.search.sizing import Quote

TRAIN_TRACES = 20  # a leader's, unless the user sets another number


@dataclass(frozen=True)
class SearchPlan:
    source: str  # the baseline, as the user named it
    title: str
    baseline: Harness
    memory: Tree
    proposer: LoadedProposer
    splits: Splits  # all of train, and the samples of dev and test
    played: Sequence[Task]  # the first of train, whose traces a proposer reads
    repeats: int
    strategy: Strategy
    bounds: Bounds
    quote: Quote
    greedy: bool  # the baseline samples at temperature 0

    @property
    def passes(self) -> tuple[int, int]:
        """The episodes of one over dev, and of one over test."""
        test = 0 if self.strategy.skip_test else len(self.splits.test)
        return len(self.splits.dev) * self.repeats, test * self.repeats

    def estimate(self) -> Estimate:
        points = self.strategy.confirm
        sizes = self.quote.sizes(points, self.greedy) if points else None
        return replace(self.quote.estimate(*self.passes), sizes=sizes)


async def plan_search(run: Run, name: str, given: GivenProposer, strategy: Strategy) -> SearchPlan:
    setup, splits = run.setup, _splits(run)
    baseline, memory = load_harness(name, setup.options.memory, setup.task_set)
    bounds = read_bounds(strategy, baseline, folder_of(name))
    if given == "knobs" and not bounds.allows("harness.toml"):
        raise InputError("`knobs` changes only harness.toml, and no --edit matches that.")
    proposer = load_proposer(given, setup, baseline, strategy, splits)
    traces = (setup.options.size_of("train") or TRAIN_TRACES) if proposer.reads_traces else 0
    played = splits.train[: max(traces, setup.options.learn)]
    count_seen(memory.files, setup.task_set, with_dev(setup.task_set.tasks))
    if proposer.reads_traces:  # and so may write Python
        check_baseline(baseline.files, setup.task_set, splits)
        try:
            await setup.sandbox.check()
        except InputError as error:
            log.warning(f"Proposals that hold Python will be turned down. {error}")
    with named(name):
        checked = await run_preflight(run, baseline, memory, splits.train, "baseline")
    title = f"Baseline: {Path(name).name or Path(name).resolve().name}"
    bounds = bounds.sending(checked.trace.requests())
    counted = PROPOSER in setup.models or not proposer.reads_traces
    quote = Quote(setup, checked, strategy, len(played), counted)
    wanted = Sampling(temperature=baseline.blueprint.settings.sampling.temperature)
    policy = setup.models["policy"]
    greedy = policy.resolve(wanted).temperature == 0
    greedy = greedy and not getattr(policy, "drops_temperature", False)
    given_parts = name, title, baseline, memory, proposer, splits, played
    plan = SearchPlan(*given_parts, setup.repeats, strategy, bounds, quote, greedy)
    _announce(setup, plan)
    return plan


def _splits(run: Run) -> Splits:
    options, (_, dev, test) = run.setup.options, run.tasks
    train = sample(in_split(with_dev(run.setup.task_set.tasks), "train"), None, options.seed)
    distinct = [len({original(task.id) for task in split}) for split in (dev, test)]
    if len(train) < max(options.learn, 1) or min(distinct) < 2:
        raise InputError(
            f"A search needs at least {max(options.learn, 1)} train, 2 dev and 2 test tasks, and "
            f"has {len(train)}, {distinct[0]} and {distinct[1]}. Give it more tasks."
        )
    return Splits(train, dev, test)


def _announce(setup: Setup, plan: SearchPlan) -> None:
    splits, cap = plan.splits, cap_of(setup.options)
    said = [f"Candidates are compared on {len(splits.dev)} dev tasks."]
    if plan.played:
        said.append(f"Each leader plays {len(plan.played)} train tasks.")
    verdict = f"The verdict is on {len(splits.test)} test tasks."
    log.info(" ".join([*said, "Test is not played." if plan.strategy.skip_test else verdict]))
    tries = 1 + len(setup.others) if plan.greedy else plan.repeats
    smallest = detectable_gain([task.id for task in splits.test], tries)
    if (points := plan.strategy.confirm) and 100 * (smallest or 1) > points:
        advice = "" if is_dry.get() else " --dry-run says which could."
        log.warning(f"These sizes cannot confirm {points:g} points.{advice}")
    if not plan.strategy.skip_test:
        log.log(*sensitivity([task.id for task in splits.test], tries, "test", plan.greedy))
    if "learn" in plan.baseline.blueprint.source.defined and not (
        setup.options.learn or plan.memory.files
    ):
        log.warning(
            "The baseline has `learn` and no memory. Without --learn N, that calls no model."
        )
    if plan.proposer.caveat:
        log.info(plan.proposer.caveat)
    if not plan.proposer.confined:
        log.warning("The proposer could read the held-out tasks, so the verdict will be unsealed.")
    if plan.proposer.reads_traces and not setup.task_set.replayable:
        log.warning("These episodes cannot be replayed, so `fork` cannot be used on their traces.")
    if plan.greedy and plan.strategy.control != "none":
        log.warning(
            "The baseline samples at temperature 0, so the attempts of --control will hardly "
            "differ. Set a temperature in the model's table."
        )
    episode, (dev, test) = plan.quote.checked.episode, plan.passes
    first = len(plan.played) + dev
    least = 2 * (first * (1 if plan.strategy.control == "none" else 2) + test)
    if option := (episode * first).over(cap):
        log.warning(
            f"{option} may not cover even the baseline: about {first} episodes. "
            "--dry-run shows the estimate."
        )
    elif option := (episode * least * RESERVE_MARGIN).over(cap):
        log.warning(
            f"{option} may not cover the baseline, one candidate and the verdict: about "
            f"{least} episodes. --dry-run shows the estimate."
        )
