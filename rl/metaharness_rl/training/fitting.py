"""What SFT and GRPO do alike: set a trainer up, run it from its last checkpoint, save the model."""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState

from metaharness.core.interface import (
    Files,
    InputError,
    Log,
    Refused,
    finish_syncing,
    log,
    save,
    sync_folder,
)
from metaharness.harness import write_folder
from metaharness.models import MANNER, template_options
from metaharness.models.local.checkpoint import Checkpoint, load_checkpoint, loading
from metaharness.report.figures import dollars
from metaharness.run import METRICS, duration
from metaharness_rl.footprint import sharded
from metaharness_rl.launch import RENDEZVOUS
from metaharness_rl.muon import MuonWithAdamW
from metaharness_rl.recipe import Fitting, TrainSettings
from metaharness_rl.results import WHOLE, drop_all_but_last, last_checkpoint

SHOWN = "loss", "eval_loss", "success", "reward", "turns", "meta_actions", "lessons", "kl"
# transformers 5.23 renamed this argument.
_FIELDS = transformers.TrainingArguments.__dataclass_fields__
RECOMPUTE = next(n for n in ("activation_checkpointing", "gradient_checkpointing") if n in _FIELDS)

SHARDS = "SHARDED_STATE_DICT"
WAIT = timedelta(hours=6)  # of a process, for the others' episodes


def join_processes(settings: TrainSettings) -> None:
    """Accelerate takes over the process group that this starts."""
    if place := os.environ.get(RENDEZVOUS):
        rank, gpu = int(os.environ["RANK"]), settings.machine.device == "cuda"
        if gpu:  # Slurm may show each of its tasks only one card
            torch.cuda.set_device(card := int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            os.environ["LOCAL_RANK"] = str(card)
        stores: Any = torch.distributed
        if Path(place).is_absolute():
            store = stores.FileStore(place, settings.machine.processes)
        else:
            job = stores.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            store = stores.PrefixStore(place, job)
        store.set_timeout(WAIT)
        torch.distributed.init_process_group(
            "nccl" if gpu else "gloo",
            store=store,
            rank=rank,
            world_size=settings.machine.processes,
            timeout=WAIT,
        )
    elif settings.machine.device == "cuda":  # or the trainer would spread over every card it sees
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]


def open_checkpoint(settings: TrainSettings, written: bool = False) -> Checkpoint:
    """The template's options are written into it, so the trained model needs no flag for them."""
    try:
        checkpoint = load_checkpoint(settings.model, settings.model)
    except Refused as error:
        raise InputError(str(error)) from None
    template = checkpoint.tokenizer.get_chat_template()
    for name, value in template_options(settings.template, written).items():
        line = f"{{%- set {name} = {name} | default({json.dumps(value)}) -%}}"
        template = line + template.replace(line, "")
    checkpoint.tokenizer.chat_template = template
    return checkpoint


def open_model(settings: TrainSettings, fitting: Fitting) -> PreTrainedModel:
    """Weights that are trained stay in fp32: bf16 would round a small update away."""
    half = settings.machine.device == "cuda" and fitting.lora_rank
    transformers.set_seed(settings.seed)
    with loading(settings.model):
        model: PreTrainedModel = transformers.AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=torch.bfloat16 if half else torch.float32, trust_remote_code=False
        )
    return model


def trainer_parts(model: PreTrainedModel, fitting: Fitting) -> dict[str, Any]:
    """The arguments that SFTTrainer and GRPOTrainer share."""
    parts: dict[str, Any] = {"model": model}
    if fitting.lora_rank:
        parts["peft_config"] = LoraConfig(
            r=fitting.lora_rank,
            lora_alpha=fitting.lora_alpha,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
    if fitting.optimizer == "muon":
        parts["optimizers"] = MuonWithAdamW(model, fitting.learning_rate), None
    return parts


def config_parts(settings: TrainSettings, fitting: Fitting, out: Path) -> dict[str, Any]:
    """The arguments that SFTConfig and GRPOConfig share."""
    gpu = settings.machine.device == "cuda"  # on a CPU, bf16 and recomputing are far slower
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(out / "tensorboard")  # its only setting
    return {
        "output_dir": str(out / "checkpoints"),
        "run_name": out.name,
        "seed": settings.seed,
        "use_cpu": not gpu,
        "bf16": gpu,
        RECOMPUTE: gpu,  # `Stepper` then switches it off in the layers that there is room for
        **(sharding(out) if sharded(settings, fitting) else {}),
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": gpu,
        "learning_rate": fitting.learning_rate,
        "lr_scheduler_type": fitting.schedule,
        "warmup_steps": fitting.warmup,
        "save_steps": fitting.save_every,
        "report_to": list(settings.report_to),
        "disable_tqdm": True,
    }


def sharding(out: Path) -> dict[str, Any]:
    """Each process saves its own shard. The first release gathered them, in a file of its own."""
    gathered = (last := last_checkpoint(out)) and (last / "pytorch_model_fsdp.bin").exists()
    form = "FULL_STATE_DICT" if gathered else SHARDS
    return {"fsdp": True, "fsdp_config": {"state_dict_type": form}}


def blank_steps(count: int) -> Any:
    """A data loader for a trainer that finds each step's rows by itself."""
    steps: Any = range(count)
    return torch.utils.data.DataLoader(steps, collate_fn=lambda _: {})


def fit(
    trainer: Trainer,
    settings: TrainSettings,
    out: Path,
    written: bool,
    harness: Callable[[], Files],
    spent: Callable[[], float] = float,
) -> None:
    """`harness` gives the files that belong beside the weights as they stand.

    `written` is whether the prompts ask for a written thought, as those of the result then will.
    """
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(_Keeper(trainer, out, harness, spent))
    if checkpoint := last_checkpoint(out):
        log.info(f"Resuming from {checkpoint}.")
        if getattr(trainer.model.config, "tie_word_embeddings", False):  # type: ignore[union-attr]
            # They are stored once, and the trainer takes the second for missing.
            hush("transformers.trainer", "loaded: ['lm_head.weight'].")
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    files = harness()
    _export(trainer, settings, out / "model")
    if trainer.is_world_process_zero():
        save(out / "model" / MANNER, {"written_thought": written})
        if files:
            write_folder(out / "harness", files)
        sync_folder(out / "model")
        sync_folder(out / "harness")
    trainer.accelerator.wait_for_everyone()


def hush(logger: str, ending: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: not record.getMessage().endswith(ending))


class _Keeper(TrainerCallback):
    """Keeps metrics.jsonl, and completes each checkpoint before the one before it goes."""

    def __init__(
        self, trainer: Trainer, out: Path, harness: Callable[[], Files], spent: Callable[[], float]
    ) -> None:
        self._trainer, self._out, self._harness, self._spent = trainer, out, harness, spent
        self._metrics = Log(out / METRICS)

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if plugin := getattr(self._trainer.accelerator.state, "fsdp_plugin", None):
            plugin.state_dict_config = plugin.optim_state_dict_config = None
            plugin.set_state_dict_type(SHARDS)  # whatever it has resumed from
        earlier = [entry.get("seconds", 0) for entry in state.log_history]
        self._start = time.monotonic() - max(earlier, default=0)
        if state.is_world_process_zero:
            self._metrics.path.unlink(missing_ok=True)
            for entry in state.log_history:
                self._metrics.append(entry)

    def on_log(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        entry = state.log_history[-1]
        entry["seconds"] = round(time.monotonic() - self._start, 1)
        usd = self._spent()  # every process takes part
        if state.is_world_process_zero:
            self._metrics.append(entry)
            if shown := ", ".join(f"{name} {entry[name]:.3g}" for name in SHOWN if name in entry):
                step, seconds = state.global_step, entry["seconds"]
                left = duration(seconds / max(step, 1) * (state.max_steps - step))
                spent = f" Spent: {dollars(usd)}." if usd else ""
                log.info(
                    f"{step}/{state.max_steps}, {duration(seconds)}, {left} left: {shown}.{spent}"
                )

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        folder, files = Path(args.output_dir, f"checkpoint-{state.global_step}"), self._harness()
        self._trainer.accelerator.wait_for_everyone()
        if state.is_world_process_zero:
            if files:
                write_folder(folder / "harness", files)
            sync_folder(folder)
            save(folder / WHOLE, {"step": state.global_step})
            finish_syncing()
            drop_all_but_last(self._out)


def _export(trainer: Trainer, settings: TrainSettings, folder: Path) -> None:
    """LoRA is merged in, and the model samples as the recipe evaluates."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    whole = trainer.accelerator.get_state_dict(trainer.model) if trainer.is_fsdp_enabled else None
    if not trainer.is_world_process_zero():
        return
    model = model.merge_and_unload() if hasattr(model, "peft_config") else model
    wanted, generation = settings.evaluation, model.generation_config
    generation.do_sample, generation.top_k = wanted.temperature > 0, None
    generation.temperature = wanted.temperature or None
    generation.top_p = wanted.top_p if wanted.temperature else None
    weights = _once_each(whole or model.state_dict(), model)
    if settings.machine.device == "cuda":
        weights = {name: tensor.to("cpu", torch.bfloat16) for name, tensor in weights.items()}
    model.config.use_cache = True
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, state_dict=dict(weights))
    model.config.dtype = next(iter(weights.values())).dtype
    model.config.save_pretrained(folder)
    assert trainer.processing_class
    trainer.processing_class.save_pretrained(folder)


def _once_each(weights: dict[str, torch.Tensor], model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Gathering or casting makes two tensors of tied weights, and both would then be saved."""
    names = dict(model.named_parameters(remove_duplicate=False)).keys()
    repeats = names - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in weights.items() if name not in repeats}
