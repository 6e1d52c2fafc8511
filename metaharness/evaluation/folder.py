"""A run's folder: one command at a time, and the same settings on every resume."""

import fcntl
import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import msgspec
from msgspec.structs import replace

from metaharness import storage
from metaharness.calls.gateway import Gateway
from metaharness.calls.ledger import Amount, Ledger
from metaharness.errors import CannotResume, InputError
from metaharness.evaluation.bench import Bench
from metaharness.harness.sources import Harness, Tree
from metaharness.options import Options, Reading, flag
from metaharness.traces.reader import read_outcome
from metaharness.types import Record, Task

log = logging.getLogger("metaharness")

RUNS = Path("traces")
MANIFEST = "run.json"
SPEND = "spend.jsonl"
LOCK = ".lock"
_MENDABLE = {"model", "role", "tasks", *Reading.__dataclass_fields__}
_FILES_OF_A_START = {LOCK, ".gitignore", "run.partial"}


class Given(Record, frozen=True):
    """What the latest command named, so that a later one need not be told again."""

    tasks: str
    models: tuple[str, ...]
    roles: tuple[str, ...]


class Manifest(Record, frozen=True):
    id: str
    command: str
    settings: dict[str, Any]
    given: Given | None = None


@dataclass(frozen=True)
class Run:
    id: str
    folder: Path
    bench: Bench
    gateway: Gateway

    @property
    def ledger(self) -> Ledger:
        return self.gateway.ledger

    def playing(self, task: Task, repeat: int) -> "Run":
        """This run, with the policy that plays that episode."""
        number = self.bench.policy_of(task, repeat)
        return self._others[number - 1] if number else self

    @cached_property
    def _others(self) -> list["Run"]:
        benches = self.bench.each_policy()[1:]
        return [new_run(self.id, self.folder, bench, self.ledger) for bench in benches]


def new_run(id: str, folder: Path, bench: Bench, ledger: Ledger) -> Run:
    return Run(id, folder, bench, Gateway(bench.models, ledger, bench.options.retries))


def fixed_settings(bench: Bench, harness: Harness, memory: Tree, **more: Any) -> dict[str, Any]:
    """Everything that can change a result, under the name of its option."""
    roles = bench.identities | bench.judge
    return {
        "harness": harness.hash,
        "memory": memory.hash,
        "tasks": [bench.task_set.name, bench.task_set.fingerprint],
        **bench.options.fixed(),
        "model": roles.pop("policy"),
        "role": roles,
        **more,
    }


@contextmanager
def open_run(
    bench: Bench, command: str, settings: dict[str, Any], name: str = "", apart: Any = None
) -> Iterator[Run]:
    """Without `--out` the folder is named after the settings, so a rerun finds it again.

    `apart` also goes into that name, but may change when the run resumes.
    """
    options = bench.options
    folder = Path(
        options.out or RUNS / (name or f"{command}-{storage.digest(settings, apart)[:8]}")
    )
    with claim(folder, command, settings, given_to(bench)) as manifest:
        yield new_run(manifest.id, folder, bench, open_ledger(folder, options))


def given_to(bench: Bench) -> Given:
    return Given(bench.tasks_name, tuple(bench.model_names), tuple(bench.options.role))


def cap_of(options: Options) -> Amount:
    caps = options.budget_usd, options.budget_tokens, options.budget_calls
    return Amount(*(math.inf if cap is None else cap for cap in caps))


def capped_ledger(folder: Path, options: Options) -> Ledger:
    ledger = Ledger(folder / SPEND, cap_of(options))
    if options.budget_usd is not None and not ledger.priced:
        raise InputError(f"{folder} has made calls of no known price. Cap --budget-tokens instead.")
    return ledger


def open_ledger(folder: Path, options: Options) -> Ledger:
    ledger = capped_ledger(folder, options)
    if calls := round(ledger.confirmed.calls):
        log.info(
            f"Resuming {folder}: its {calls:,} recorded replies are used again where the "
            "prompts are the same. "
            "For a fresh measurement, choose another --out."
        )
    return ledger


def run_holding(path: Path) -> tuple[Path, Manifest] | None:
    """The nearest run's folder at or above `path`."""
    for folder in (path, *path.parents):
        if (folder / MANIFEST).is_file():
            return folder, storage.load(folder / MANIFEST, Manifest)
    return None


def in_use(folder: Path) -> bool:
    """Whether a command holds the folder. Unlike `claim`, this writes nothing."""
    with suppress(FileNotFoundError), (folder / LOCK).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def claim(
    folder: Path, command: str, settings: dict[str, Any], given: Given | None = None
) -> Iterator[Manifest]:
    """Lock a folder that is new, or holds a run of this command with these settings."""
    settings = msgspec.json.decode(msgspec.json.encode(settings))
    names = {path.name for path in folder.glob("*")}
    if folder.is_file() or (MANIFEST not in names and names - _FILES_OF_A_START):
        raise InputError(f"{folder} holds something that is not a run. Choose another --out.")
    storage.ignored_folder(folder)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0.5)  # `in_use` holds it for a moment
    except filelock.Timeout:
        raise InputError(
            f"Another command is using {folder}. Wait, or choose another --out."
        ) from None
    try:
        if not (folder / MANIFEST).exists():
            storage.save(folder / MANIFEST, Manifest(secrets.token_hex(8), command, settings))
        manifest = storage.load(folder / MANIFEST, Manifest)
        if manifest.settings != settings and _is_blank(folder):
            mended = {n: v for n, v in settings.items() if n in _MENDABLE or "." in n}
            manifest = replace(manifest, settings=manifest.settings | mended)
        _check_resume(folder, manifest, command, settings)
        storage.save(folder / MANIFEST, replace(manifest, given=given))
        yield manifest
    finally:
        lock.release()


def _is_blank(folder: Path) -> bool:
    """With no result yet, a model, a grader or a recipe's key can be mended, and replies kept."""
    outcomes = map(read_outcome, folder.glob("**/episodes/*/*.jsonl"))
    scored = any(outcome and outcome.score is not None for outcome in outcomes)
    learned = "**/learning/*.jsonl", "checkpoints/*", "model/*"
    return not (scored or any(any(folder.glob(pattern)) for pattern in learned))


def _check_resume(folder: Path, old: Manifest, command: str, settings: dict[str, Any]) -> None:
    if old.command != command:
        raise InputError(f"{folder} holds a run of `{old.command}`. Choose another --out.")
    for name, value in settings.items():
        if (before := old.settings.get(name)) != value:
            what = f"the {name}" if name in ("harness", "data", "recording") else flag(name)
            what = name if "." in name else what  # a key of a training recipe
            change = f"{what} has changed from {_shown(before)} to {_shown(value)}"
            raise CannotResume(f"{folder} cannot resume, as {change}")


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
