"""`train sft` and `train grpo`: check the input, claim a folder, and start the processes."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from msgspec.structs import replace

from metaharness.core.interface import InputError, digest, load, log
from metaharness.harness import Harness, Tree, load_harness, named, tree_hash, with_memory
from metaharness.models import load_model
from metaharness.run import (
    RESULT,
    RUNS,
    Ending,
    Learner,
    Run,
    Trainee,
    blocking,
    claim,
    divided,
    in_split,
    is_former,
    load_tasks,
    remember_division,
    run_holding,
    run_preflight,
    spent_in,
    store,
    whole_ledger,
)
from metaharness_rl import disk, readiness
from metaharness_rl.advantages import advantage_name, advantage_of
from metaharness_rl.collect import Collected
from metaharness_rl.data import CARD, data_files, read_examples
from metaharness_rl.nodes import launch_everywhere
from metaharness_rl.recipe import CONSOLIDATOR, EPISODE, POLICY, SCRATCH, Method, TrainSettings
from metaharness_rl.results import Trained, drop_all_but_last, read_metrics
from metaharness_rl.reward_terms import remember_functions

S = TypeVar("S", bound=TrainSettings)


def run_sft(data: Path, settings: TrainSettings, out: Path | None = None) -> Trained:
    settings = readiness.ready(located(settings), "sft")
    files = [path for path in data_files(data) if path]
    counts = [sum(1 for _ in read_examples(path)) for path in files]
    if not counts[0]:
        raise InputError(f"{files[0]} has no row.")
    card = load(data / CARD, Collected) if (data / CARD).is_file() else None
    if card and card.stop_reason != "complete":
        log.warning(f"The collection in {data} stopped early. Run it again for the rest.")
    harness = {}
    if (data / "harness").is_dir():
        harness = with_memory(*(tree.files for tree in load_harness(str(data / "harness"))))
    tables = ("sft", SCRATCH) if settings.model == SCRATCH else ("sft",)
    contents = [hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files]
    given = {"data": contents, "harness": tree_hash(harness)}
    fixed, begun = (_fixed(each, *tables) | given for each in (settings, settings.as_released()))
    if is_former(_folder("sft", settings, begun, out)):
        settings, fixed = settings.as_released(), begun

    def arguments(folder: Path) -> tuple[object, ...]:
        if settings.model != SCRATCH:
            return settings, data, harness
        model = _scratch_model(files[0], settings, folder / SCRATCH)
        return replace(settings, model=str(model)), data, harness

    trainee = trainee_of(settings, _tasks_behind(files[0]))
    return _run("sft", settings, trainee, card.role if card else POLICY, fixed, out, arguments)


def _tasks_behind(rows: Path) -> str:
    """Those that the teacher played, if its traces are here. Otherwise, the data's own name."""
    trace = next(read_examples(rows)).trace
    run = run_holding(Path(trace)) if trace else None
    return run[1].given.tasks if run and run[1].given else f"data:{rows.name}"


def trainee_of(settings: TrainSettings, tasks: str) -> Trainee:
    """A model that was trained here goes by the one that it first came from."""
    if settings.model == SCRATCH:
        return Trainee("a model from scratch", tasks)
    run = run_holding(Path(settings.model)) if settings.model.endswith("/model") else None
    return Trainee(run[1].trainee.model if run and run[1].trainee else settings.model, tasks)


def run_grpo(
    settings: TrainSettings, out: Path | None = None, memory: Path | None = None
) -> Trained:
    if settings.model == SCRATCH:
        raise InputError("GRPO cannot start from random weights. Give --model the result of SFT.")
    settings = readiness.ready(located(settings), "grpo")
    model, role = Path(settings.model), settings.trained_role
    if settings.model.endswith("/model") and (result := model.with_name(RESULT)).is_file():
        earlier = load(result, Trained).role
        if earlier != role:
            log.warning(f"The model was trained as the {earlier}, and now is the {role}.")
    tasks = load_tasks(settings.tasks, settings.options())
    harness, start = load_harness(settings.harness, memory, tasks)
    if settings.grpo.inherit_bank and not (memory or start.files):
        start = _memory_beside(model, harness)
    settings = with_consolidator(settings, harness)
    start, setting = check_episodes(settings, harness, start, for_good=True)
    former, released = harness.former or harness, settings.as_released()
    begun = _fixed_of_grpo(released, former, start, setting)
    if is_former(_folder("grpo", settings, begun, out), former.hash):
        if former is not harness:
            log.info(f"{harness.name} has changed since this run began. It keeps {former.name}.")
        settings, harness = released, former
    fixed = _fixed_of_grpo(settings, harness, start, setting)
    trainee = trainee_of(settings, settings.tasks)
    return _run("grpo", settings, trainee, role, fixed, out, lambda _: (settings, harness, start))


def _fixed_of_grpo(
    settings: TrainSettings, harness: Harness, memory: Tree, setting: dict[str, Any]
) -> dict[str, Any]:
    fixed = _fixed(settings, "grpo", "reward", "reading") | setting
    fixed |= {"harness": harness.hash, "memory": memory.hash}
    fixed |= {"max_turns": settings.max_turns, "max_reply_tokens": settings.max_reply_tokens}
    if (advantage := advantage_name(settings)) != EPISODE:  # the first release had no other
        fixed["grpo.advantage"] = advantage
    return fixed


def _memory_beside(model: Path, harness: Harness) -> Tree:
    """The bank that a model was trained with, if that was under the same harness."""
    if model.name != "model" or not (beside := model.with_name("harness")).is_dir():
        return Tree()
    trained_with, memory = load_harness(str(beside))
    if trained_with not in (harness, harness.former):
        log.warning(f"The model was trained under {beside}. This harness differs, and has no bank.")
        return Tree()
    return memory


def _scratch_model(rows: Path, settings: TrainSettings, folder: Path) -> Path:
    """A model with random weights, whose tokenizer has the words of these rows."""
    if not folder.exists():
        from metaharness_rl.scratch import build

        examples = read_examples(rows)
        texts = (turn["content"] for each in examples for turn in (*each.prompt, *each.completion))
        build(texts, settings.scratch, partial := folder.with_suffix(".partial"), settings.seed)
        partial.rename(folder)
    return folder.resolve()


def with_consolidator(settings: TrainSettings, harness: Harness) -> TrainSettings:
    """Bind the role. It is never the policy, whose weights change while it would be asked."""
    grpo = settings.grpo
    if settings.executor:
        if not harness.blueprint.learns:
            raise InputError(
                f"With an executor, the consolidator is trained, and {settings.harness} has none."
            )
        if grpo.consolidator or not grpo.learn:
            raise InputError("With an executor, remove grpo.consolidator and grpo.learn.")
        return settings
    if not (grpo.learn and harness.blueprint.learns):
        return replace(settings, grpo=replace(grpo, learn=False, consolidator=""))
    bound = (each.partition("=")[0].strip() for each in settings.role)
    if not grpo.consolidator and CONSOLIDATOR in bound:
        return settings
    if not (name := grpo.consolidator or settings.teacher.model):
        raise InputError(
            "The harness learns between updates, and that needs a model. Give --consolidator "
            "MODEL, or freeze its memory with --set grpo.learn=false."
        )
    return replace(settings, role=(*settings.role, f"consolidator={name}"))


@blocking
async def check_episodes(
    settings: TrainSettings, harness: Harness, memory: Tree, for_good: bool = False
) -> tuple[Tree, dict[str, Any]]:
    """Preflight, and store labelled examples as `eval` does. Gives that memory and the setting."""
    policy, options = settings.executor or "local/in-training", settings.options()  # never loaded
    async with Run(
        tasks=settings.tasks, model=policy, options=options, trust=settings.trust
    ) as run:
        setup = run.setup
        train = in_split(divided(setup.task_set.tasks), "train")
        if len(train) < settings.grpo.tasks:
            raise InputError(
                f"grpo.tasks is {settings.grpo.tasks}, and there are {len(train)} train tasks."
            )
        kind, count = Counter(task.group for task in train).most_common()[-1]
        if settings.executor and count < settings.grpo.chain:
            raise InputError(
                f"grpo.chain is {settings.grpo.chain}, and train has only {count} tasks"
                f"{f' of the type {kind}' if kind else ''}."
            )
        with named(settings.harness):
            tried = await run_preflight(run, harness, memory, train, "evaluation")
        for term in settings.reward.terms.values():
            term(tried.trace)
        advantage_of(settings)([tried.trace] * 2, [0.0, 1.0])
        if for_good:
            remember_division(setup.task_set)
        with TemporaryDirectory() as name:
            folder = Path(name)
            # The memory's hash is a setting of the run, so it must not depend on the release.
            unmarked = dataclasses.replace(setup.task_set, marks=None)
            free = run.branch(folder, whole_ledger(folder), task_set=unmarked)
            learner = Learner(free, harness, memory, folder)
            await learner.store_examples(train)
        tasks = [setup.task_set.name, setup.task_set.fingerprint]
        return learner.memory, {"tasks": tasks, "role": setup.identities | setup.cast}


def located(settings: S) -> S:
    """A model may be named as `eval` names it, or by the folder of the run that trained it."""
    name = settings.model.removeprefix("local/").removeprefix("vllm/")
    folder = Path(name).expanduser()
    folder = folder / "model" if (folder / "model/config.json").is_file() else folder
    if name != SCRATCH and folder.exists():
        name = str(folder.resolve())
    return replace(settings, model=name)


def _fixed(settings: TrainSettings, *tables: str) -> dict[str, Any]:
    model = {} if settings.model == SCRATCH else load_model(f"local/{settings.model}").identity
    return settings.flat(*tables) | {
        "model": model.get("weights", settings.model),
        "seed": settings.seed,
        "machine.processes": settings.machine.processes,
        "template.options": settings.template,
    }


def _folder(kind: Method, settings: TrainSettings, fixed: dict[str, Any], out: Path | None) -> Path:
    terms = settings.reward.terms if kind == "grpo" else {}
    return Path(out or RUNS / f"{kind}-{digest(fixed, *sorted(terms))[:8]}")


def _run(
    kind: Method,
    settings: TrainSettings,
    trainee: Trainee,
    role: str,
    fixed: dict[str, Any],
    out: Path | None,
    arguments: Callable[[Path], tuple[object, ...]],
) -> Trained:
    """`arguments` gives those of the stage's `train`, once the folder is claimed."""
    folder = _folder(kind, settings, fixed, out)
    ending, counts = Ending(), None
    with claim(folder, f"train {kind}", fixed, trainee):
        if kind == "grpo":
            remember_functions(folder, settings)
        if earlier := finished(folder):
            return earlier
        drop_all_but_last(folder)  # what a kill left would lie beside the next two
        disk.require(disk.need(settings, kind, folder).peak, disk.free_in(folder), folder)
        log.info(f"Training in {folder}.")
        with ending.caught():
            train, processes = f"metaharness_rl.training.{kind}:train", settings.machine.processes
            counts = launch_everywhere(
                train, *arguments(folder), folder=folder, processes=processes
            )
        metrics = read_metrics(folder)
        result = Trained(
            model=None,
            harness=None,
            role=role,
            steps=int(metrics[-1]["step"] or 0) if metrics else 0,
            seconds=(metrics[-1]["seconds"] or 0) if metrics else 0,
            cost_usd=spent_in([folder]),
            **ending.fields(folder),
            **counts or {"too_long": int(sum(m.get("rows/too_long") or 0 for m in metrics))},
        )
        if ending.reason == "complete":
            result = replace(result, **_places(folder))
        return store(result)


def finished(folder: Path) -> Trained | None:
    if (folder / RESULT).exists() and (folder / "model").is_dir():
        earlier: Trained = load(folder / RESULT, Trained)
        if earlier.model:
            return replace(earlier, **_places(folder))
    return None


def _places(folder: Path) -> dict[str, str | None]:
    harness = str(folder / "harness") if (folder / "harness").is_dir() else None
    return {"run_dir": str(folder), "model": str(folder / "model"), "harness": harness}
