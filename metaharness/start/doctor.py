"""`doctor`: what this machine can run. It calls no model."""

import asyncio
import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from metaharness import config
from metaharness.environments import load_tasks
from metaharness.errors import InputError, MachineError
from metaharness.models import load_model
from metaharness.sandbox import Sandbox
from metaharness.types import Record

EXTRAS = {
    "local": "transformers",
    "litellm": "litellm",
    "docker": "docker",
    "reference": "alfworld",
}


class Check(Record, frozen=True):
    name: str
    ok: bool
    detail: str


def doctor() -> list[Check]:
    checks: dict[str, Callable[[], str]] = {
        "git": _git,
        config.FILE: _settings,
        "sandbox": lambda: asyncio.run(_sandbox()),
        **{key: partial(_key, key) for key in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")},
        **{f"extra: {extra}": partial(_extra, extra) for extra in EXTRAS},
        "ALFWorld games": lambda: f"{len(load_tasks('alfworld').tasks):,} found",
    }
    return [_run(name, check) for name, check in checks.items()]


def _run(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, check())
    except (InputError, MachineError) as error:
        return Check(name, False, str(error))


def _git() -> str:
    if not (path := shutil.which("git")):
        raise InputError("Not found. Install git: every search needs it.")
    return path


def _settings() -> str:
    tables = config.model_tables()
    prices = {name: load_model(name, tables).price for name in tables}
    models = ", ".join(name if price else f"{name} (no price)" for name, price in prices.items())
    return f"models: {models}" if models else "no model tables"


async def _sandbox() -> str:
    sandbox = Sandbox()
    try:
        return await sandbox.check()
    finally:
        await sandbox.close()


def _key(name: str) -> str:
    if not os.environ.get(name):
        raise InputError("Not set.")
    return "set"


def _extra(extra: str) -> str:
    try:
        return f"{EXTRAS[extra]} {version(EXTRAS[extra])}"
    except PackageNotFoundError:
        raise InputError(f"Not installed. In a clone: pip install '.[{extra}]'") from None
