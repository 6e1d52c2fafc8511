"""`doctor --recipe`: every check that a recipe's stages would make, and their memory."""

from functools import partial
from importlib.util import find_spec
from typing import Literal

from msgspec.structs import replace

from metaharness.errors import InputError, Refused
from metaharness.start.doctor import Check, run_check
from metaharness_rl import footprint, preflight, stages
from metaharness_rl.recipe import SCRATCH, Settings
from metaharness_rl.recipes import load_recipe

ASSUMED_CARD = 80 * 10**9  # where there is none to ask


def check_recipe(name: str) -> list[Check]:
    """Those of the recipe's own settings, then those in which a row differs."""
    recipe = load_recipe(name)
    found = dict.fromkeys([*_checks(recipe, "sft"), *_checks(recipe, "grpo")])
    for key, row in recipe.rows.items():
        for check in _checks(row, row.train) if row.train else ():
            if check not in found:
                found[replace(check, name=f"rows.{key}: {check.name}")] = None
    return list(found)


def _checks(settings: Settings, stage: Literal["sft", "grpo"]) -> list[Check]:
    settings = preflight.with_sampler(stages.located(settings))
    checks = preflight.checks(settings, stage)
    if settings.machine.device == "cuda" and settings.model != SCRATCH:
        checks[f"{stage} memory"] = partial(_memory, settings, stage)
    return [run_check(name, check) for name, check in checks.items()]


def _memory(settings: Settings, stage: Literal["sft", "grpo"]) -> str:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError("No estimate without the `train` extra.")
    card = preflight.smallest_card(settings).memory if preflight.cards() else ASSUMED_CARD
    try:
        peaks = footprint.estimate(settings, stage, card)
    except Refused as error:
        raise InputError(f"No estimate: {error}") from None
    if excess := footprint.excess(settings, stage, card):
        raise InputError(excess)
    lines = (footprint.described(*peak) for peak in peaks.items())
    return "\n".join([f"On each card of {footprint.gigabytes(card)}:", *lines])
