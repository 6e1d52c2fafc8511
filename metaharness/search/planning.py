"""Checks a search's input, and names what could keep it from an answer, before it spends."""

import logging
from dataclasses import dataclass

from metaharness.errors import InputError
from metaharness.evaluation.bench import Bench
from metaharness.evaluation.provenance import count_seen
from metaharness.evaluation.rehearsal import Rehearsed, rehearse
from metaharness.evaluation.spending import cap_of
from metaharness.evaluation.splits import with_dev
from metaharness.evaluation.statistics import sensitivity
from metaharness.harness.sources import Harness, Tree, load_harness, named
from metaharness.options import Strategy
from metaharness.search.proposers import load_proposer
from metaharness.search.proposers.protocol import Proposer
from metaharness.search.racing import REMEASURE
from metaharness.search.seal import check_baseline
from metaharness.search.splits import Splits, choose_splits
from metaharness.search.verdict import RESERVE_MARGIN
from metaharness.types import Sampling

log = logging.getLogger("metaharness")


@dataclass(frozen=True)
class Plan:
    baseline: Harness
    memory: Tree
    proposer: Proposer
    splits: Splits
    rehearsed: Rehearsed
    repeats: int
    strategy: Strategy

    @property
    def candidate_episodes(self) -> int:
        return len(self.splits.played) + len(self.splits.dev) * self.repeats

    def episodes(self, iterations: int) -> int:
        """If every race ran to the end of dev, and was measured again."""
        again = min(REMEASURE, len(self.splits.dev) * self.repeats) if self.strategy.risk else 0
        searched = (self.candidate_episodes + again) * (iterations + 1)
        return (
            searched * (1 if self.strategy.control == "none" else 2)
            + 2 * len(self.splits.test) * self.repeats
        )


async def plan_search(bench: Bench, name: str, proposer_name: str, strategy: Strategy) -> Plan:
    baseline, memory = load_harness(name, bench.options.memory, bench.task_set)
    proposer = load_proposer(proposer_name, bench, baseline, strategy)
    splits = choose_splits(bench, proposer.reads_traces)
    count_seen(memory.files, bench.task_set, with_dev(bench.task_set.tasks))
    if proposer.reads_traces:  # and so may write Python
        check_baseline(baseline.files, bench.task_set, splits)
        try:
            await bench.sandbox.check()
        except InputError as error:
            log.warning(f"Proposals that hold Python will be turned down. {error}")
    with named(name):
        rehearsed = await rehearse(bench, baseline, memory, splits.train, "baseline")
    plan = Plan(baseline, memory, proposer, splits, rehearsed, bench.repeats, strategy)
    _announce(bench, plan)
    return plan


def _announce(bench: Bench, plan: Plan) -> None:
    splits, cap = plan.splits, cap_of(bench.options)
    log.info(
        f"Each candidate plays {len(splits.played)} train and up to {len(splits.dev)} dev tasks; "
        f"{len(splits.test)} test tasks give the verdict."
    )
    log.log(*sensitivity([task.id for task in splits.test], bench.repeats, "test"))
    if "learn" in plan.baseline.blueprint.source.defined and not (
        bench.options.learn or plan.memory.files
    ):
        log.warning(
            "The baseline has `learn` and no memory. Without --learn N, that calls no model."
        )
    if plan.proposer.caveat:
        log.info(plan.proposer.caveat)
    if not plan.proposer.confined:
        log.warning("The proposer could read the held-out tasks, so the verdict will be unsealed.")
    if plan.proposer.reads_traces and not bench.task_set.replayable:
        log.warning("These tasks cannot be replayed, so `fork` cannot be used on their traces.")
    wanted = Sampling(temperature=plan.baseline.blueprint.settings.sampling.temperature)
    greedy = bench.models["policy"].resolve(wanted).temperature == 0
    if greedy and plan.strategy.control != "none":
        log.warning(
            "The baseline samples at temperature 0, so the attempts of --control will hardly "
            "differ. Set a temperature in the model's table."
        )
    if option := (plan.rehearsed.episode * plan.candidate_episodes).over(cap):
        log.warning(
            f"{option} may not cover even the baseline: about {plan.candidate_episodes} episodes. "
            "--dry-run shows the estimate."
        )
    elif option := (plan.rehearsed.episode * plan.episodes(1) * RESERVE_MARGIN).over(cap):
        log.warning(
            f"{option} may not cover the baseline, one candidate and the verdict: about "
            f"{plan.episodes(1)} episodes. --dry-run shows the estimate."
        )
