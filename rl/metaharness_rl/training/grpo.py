"""GRPO: joins the trainer, a sampler and the rollout source."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from anyio.from_thread import start_blocking_portal
from trl.trainer.grpo_config import GRPOConfig

from metaharness.core.interface import Files, InputError
from metaharness.harness import Harness, Tree, load_harness, with_memory
from metaharness.models import load_model
from metaharness.models.local.checkpoint import Checkpoint
from metaharness.run import Run, cap_of, whole_ledger
from metaharness_rl.recipe import TrainSettings
from metaharness_rl.results import last_checkpoint
from metaharness_rl.training import fitting
from metaharness_rl.training.chains import Chains
from metaharness_rl.training.policy import Policy, Syncing, in_place
from metaharness_rl.training.rollouts import Rollouts
from metaharness_rl.training.rows import Group
from metaharness_rl.training.trainer import CONFIG, EpisodeTrainer, Source
from metaharness_rl.training.vllm_server import check_server


def train(settings: TrainSettings, harness: Harness, memory: Tree, out: Path) -> None:
    fitting.join_processes(settings)
    if resumed := last_checkpoint(out):
        _, memory = load_harness(str(resumed / "harness"))

    def source(update: int) -> tuple[list[Group], dict[str, float]]:
        with syncing() as new_sampler:
            policy = Policy(checkpoint, new_sampler, settings, update, reasons=not written)
            return rollouts.groups(update, policy)

    written = not load_model(f"local/{settings.model}").reasons
    checkpoint = fitting.open_checkpoint(settings, written)
    context = settings.longest_row("grpo", checkpoint.context)
    if settings.machine.sampler == "vllm-server":
        context = min(context, check_server(settings, checkpoint.context))
    checkpoint = replace(checkpoint, context=context)
    model = fitting.open_model(settings, settings.grpo)
    trainer = new_trainer(settings, model, checkpoint.tokenizer, source, out)
    syncing = _syncing(settings, trainer, checkpoint)
    player = settings.executor or f"local/{settings.model}"
    opening = Run(
        tasks=settings.tasks, model=player, options=settings.options(), trust=settings.trust
    )
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(opening) as opened:
        if len({*gather_object([opened.setup.task_set.fingerprint])}) > 1:
            raise InputError(f"The machines do not all have the same {settings.tasks} tasks.")
        ledger = whole_ledger(out, cap_of(opened.setup.options), str(trainer.args.process_index))
        run = opened.branch(out, ledger)
        kind = Chains if settings.executor else Rollouts
        rollouts = kind(portal, run, harness, memory, settings)

        def files() -> Files:
            return with_memory(harness.files, rollouts.latest_memory().files)

        def paid() -> float:
            return float(sum(gather_object([ledger.confirmed.usd])))

        try:
            fitting.fit(trainer, settings, out, written, files, paid)
        finally:
            rollouts.wait()


def new_trainer(
    settings: TrainSettings, model: Any, tokenizer: Any, source: Source, out: Path
) -> EpisodeTrainer:
    grpo = settings.grpo
    config = GRPOConfig(
        **fitting.config_parts(settings, grpo, out) | CONFIG,
        max_steps=grpo.updates,
        beta=grpo.kl,
        epsilon=grpo.clip,
        temperature=grpo.temperature,
        logging_steps=1,
    )
    return EpisodeTrainer(
        source,
        settings,
        **fitting.trainer_parts(model, grpo),
        args=config,
        processing_class=tokenizer,
    )


def _syncing(settings: TrainSettings, trainer: EpisodeTrainer, checkpoint: Checkpoint) -> Syncing:
    """Every process calls this, before training begins."""
    if settings.machine.sampler == "transformers":
        return partial(in_place, trainer.model, checkpoint)
    from metaharness_rl.training.vllm_sync import colocated, served

    start = served if settings.machine.sampler == "vllm-server" else colocated
    return start(settings, trainer, checkpoint)
