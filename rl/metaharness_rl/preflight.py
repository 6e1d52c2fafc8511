"""Whether this machine can run a recipe. No model is loaded."""

from importlib.util import find_spec
from typing import Literal

from msgspec.structs import replace

from metaharness.errors import InputError
from metaharness_rl.recipe import Settings

Stage = Literal["sft", "grpo", "eval"]


def ready(settings: Settings, stage: Stage) -> Settings:
    """Raise what would stop the stage. Gives the settings with an `auto` sampler chosen."""
    machine = settings.machine
    if stage == "sft" and settings.sft.batch % machine.processes:
        raise InputError("sft.batch must be a multiple of machine.processes.")
    if machine.sampler == "auto":
        vllm = machine.device == "cuda" and find_spec("vllm")
        machine = replace(machine, sampler="vllm" if vllm else "transformers")
    return replace(settings, machine=machine)
