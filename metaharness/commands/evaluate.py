"""`eval`: one harness, one split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from metaharness.core.errors import InputError, log, nearest
from metaharness.core.options import Options
from metaharness.core.types import Task
from metaharness.environments import GivenTasks
from metaharness.episode.interrupts import blocking, cancellable
from metaharness.harness.sources import Harness, Tree, load_harness, named
from metaharness.harness.trees import write_folder
from metaharness.run.borrowing import borrow, lending_cells, lending_evaluations
from metaharness.run.latency import latency_of
from metaharness.run.layout import trace_path
from metaharness.run.learning import Learner
from metaharness.run.measurement import Episode, Measurement, episodes_of, measure
from metaharness.run.preflight import estimate, run_preflight
from metaharness.run.project import count_looks
from metaharness.run.results import Ending, Estimate, EvalResult, dry_run, end_if_dry, store
from metaharness.run.resuming import Claim, edition_in
from metaharness.run.run import Run
from metaharness.run.setup import Players, Setup
from metaharness.run.snapshots import count_seen, keep_snapshot
from metaharness.run.splits import choose_split, divided, in_split, lacks_dev, sample, with_dev


@dataclass(frozen=True)
class EvalPlan:
    harness: Harness
    memory: Tree
    split: str
    tasks: Sequence[Task]
    lessons: Sequence[Task]  # train tasks that are played first
    examples: Sequence[Task]  # train tasks that are only stored
    seen: int
    estimate: Estimate

    def resumed_in(self, folder: Path) -> "EvalPlan":
        return replace(self, harness=edition_in(folder, self.harness))


@cancellable
async def aevaluate(
    harness: str,
    tasks: GivenTasks,
    model: Players,
    options: Options = Options(),
    *,
    split: str | None = None,
    online: bool = False,
    trust: bool = False,
) -> EvalResult:
    """Run a harness on a split. Calling it again with the same arguments resumes the run."""
    async with Run(tasks=tasks, model=model, options=options, trust=trust) as run:
        loaded, memory = load_harness(harness, options.memory, run.setup.task_set)
        check_roles(run.setup, [loaded])
        with named(harness):
            plan = await plan_evaluation(run, loaded, memory, split)
        end_if_dry(plan.estimate)
        settings = settings_for(run.setup, plan, online)
        run.claim("eval", settings, harness=harness, memory=memory, harnesses=[loaded])
        plan = plan.resumed_in(run.folder)
        borrow_replies(run, plan, run.folder, online)
        log.info(f"Evaluating in {run.folder}. Split: {plan.split}. Tasks: {len(plan.tasks)}.")
        if loaded.blueprint.learns and not memory.files:
            log.info("The harness starts with nothing learned.")
        return (await carry_out(run, {run.folder: plan}, online))[0]


evaluate = blocking(aevaluate)
estimate_eval = dry_run(aevaluate)


def check_roles(setup: Setup, harnesses: Sequence[Harness]) -> None:
    roles, called = setup.players.keys() - {"policy"}, {"consolidator", *setup.task_set.cast}
    if roles and not any(each.blueprint.source.files for each in harnesses):
        raise InputError(f"Nothing calls --role {min(roles)}. {nearest(min(roles), called)}")


def settings_for(setup: Setup, plan: EvalPlan, online: bool) -> dict[str, Any]:
    return setup.settings(plan.harness.hash, plan.memory.hash, split=plan.split, online=online)


def borrow_replies(run: Run, plan: EvalPlan, arm: Path, online: bool) -> None:
    if (options := run.setup.options).out:  # which asks for a measurement of its own
        return
    alone = Claim(run.setup, "eval", settings_for(run.setup, plan, online))
    place = run.arm_folder(plan.harness, plan.memory).relative_to(run.folder)
    cells = list(lending_cells(alone, place, run.folder))
    if cells or arm != run.folder:  # else the run's elders lend theirs as they are needed
        others = [folder for folder in lending_evaluations(alone) if folder != run.folder]
        episodes = episodes_of(plan.tasks, options.repeats) + episodes_of(plan.lessons, 1)
        borrow([*others, *cells], episodes, run.folder, arm)


async def plan_evaluation(run: Run, harness: Harness, memory: Tree, split: str | None) -> EvalPlan:
    setup, options, every = run.setup, run.setup.options, run.setup.task_set.tasks
    every = divided(every) if split not in (None, "all") else every
    if lacks_dev(every) and split in (None, "dev", "val", "validation"):
        every = with_dev(every)
    split = choose_split(every, split)
    if split == "all" and (options.train_size or options.dev_size or options.test_size):
        raise InputError(
            "With all the tasks, there are no splits to size. Use --limit, or a --split."
        )
    chosen = in_split(every, split) or every  # "all" of tasks that have splits
    tasks = sample(chosen, options.size_of(chosen[0].split), options.seed)
    evaluated = {task.id for task in tasks}
    train = sample(in_split(every, "train"), None, options.seed)
    train = [task for task in train if task.id not in evaluated]
    if options.learn > len(train):
        raise InputError(
            f"--learn {options.learn} needs that many train tasks besides the evaluated ones, and "
            f"there are {len(train)}. Lower it, or learn from the evaluated tasks with --online."
        )
    seen = count_seen(memory.files, setup.task_set, tasks)
    checked = await run_preflight(run, harness, memory, train + tasks, "evaluation")
    learn = options.learn if harness.blueprint.learns else 0  # or it would play them for nothing
    guess = estimate(setup, checked, len(tasks) * options.repeats + learn)
    lessons, examples = train[:learn], train[learn:]
    return EvalPlan(harness, memory, split, tasks, lessons, examples, seen, guess)


async def carry_out(
    run: Run,
    plans: Mapping[Path, EvalPlan],
    online: bool = False,
    stopped: Ending | None = None,
    further: Callable[[int], int] = lambda repeats: 0,
) -> list[EvalResult]:
    """Play harnesses side by side on the same tasks, each in the run's folder or one inside it.

    If the command has `stopped` already, this only measures what is on disk. `further` is told the
    repeats that have been played, and may ask for more. Those that are cut off are not measured.
    """
    plans = {folder: plan.resumed_in(run.folder) for folder, plan in plans.items()}
    learners = [Learner(run, plan.harness, plan.memory, folder) for folder, plan in plans.items()]
    plan, ending = next(iter(plans.values())), Ending()
    repeats = run.setup.options.repeats
    for learner in learners:
        write_folder(learner.folder / "harness", learner.harness.files)
    if stopped:
        with ending.caught():  # a batch that is left holds its worst case of the budget
            await run.scheduler.collect()
        return [_result(plans[each.folder], each, stopped, online, repeats) for each in learners]
    with ending.caught():
        for learner, own in zip(learners, plans.values(), strict=True):
            await learner.withhold([*own.lessons, *in_split(plan.tasks, "train")])
            await learner.store_examples(own.examples)
            await learner.practise(own.lessons, "learning", paid=True)
        for learner in learners:
            run.look(plan.tasks, learner.harness.hash, learner.folder)
        unplayed = [replace(learner, problems=[]) for learner in learners]
        await _play(run, learners, plan, online, range(repeats), plan.split)
        while more := further(repeats):  # from the first memory: a later one may hold the answers
            anew, title = [*map(replace, unplayed)], f"{plan.split}, repeat {repeats + 1}"
            await _play(run, anew, plan, online, range(repeats, repeats + more), title)
            repeats += more
    return [_result(plans[each.folder], each, ending, online, repeats) for each in learners]


async def _play(
    run: Run, learners: Sequence[Learner], plan: EvalPlan, online: bool, repeats: range, title: str
) -> None:
    options = run.setup.options
    if online or (plan.split != "all" and plan.tasks[0].split == "train"):
        # Each learns as it goes, so they take turns by the batch. A lag spans two batches.
        in_turns = len(learners) > 1 and not options.learn_lag
        size = options.learn_batch if in_turns and not options.batch else len(plan.tasks)
        for start, learner in product(range(0, len(plan.tasks), size), learners):
            await learner.practise(plan.tasks[start : start + size], title, online, repeats.stop)
    else:
        episodes = [(task, repeat) for repeat in repeats for task in plan.tasks]
        await run.compare([learner.arm for learner in learners], episodes, title)


def _result(
    plan: EvalPlan, learner: Learner, ending: Ending, online: bool, repeats: int
) -> EvalResult:
    run, blueprint, task_set = learner.run, plan.harness.blueprint, learner.run.setup.task_set
    learner.warn()
    found = measure(learner.folder, plan.tasks, repeats)
    unsplit = plan.tasks[0].split == "all" and task_set.labelled and blueprint.keeps_examples
    if (blueprint.settings.examples.count or unsplit) and not learner.memory.files and found.scored:
        log.warning("The harness had no examples. Give it train tasks, or --split dev.")
    keep_snapshot(run.folder, learner.memory)
    about: dict[str, Any] = {"split": plan.split, "online": online, "seen": plan.seen}
    about |= {"harness": plan.harness.hash, "memory": learner.memory.hash}
    about["lessons"] = tuple(task.id for task in plan.lessons)
    return conclude(run, learner.folder, episodes_of(plan.tasks, repeats), found, ending, **about)


def conclude(
    run: Run,
    folder: Path,
    episodes: Sequence[Episode],
    found: Measurement,
    ending: Ending,
    **about: Any,
) -> EvalResult:
    ending = ending.after(found)
    declined = ending.reason == "refused" and found.stops.keys() == {"refused"}
    score = None if found.cut or declined else found.score  # short episodes end first, and bias it
    result = EvalResult(
        attempted=found.scored + found.errored + found.cut,
        scored=found.scored,
        errored=found.errored,
        score=score.mean if score else None,
        ci_low=score.low if score else None,
        ci_high=score.high if score else None,
        test_looks=count_looks(run.setup.task_set),
        measurement=found.with_names(run.setup.task_set.tasks),
        latency=latency_of(trace_path(folder, *each) for each in episodes),
        **about,
        **ending.fields(folder, run.ledger),
    )
    return store(result)
