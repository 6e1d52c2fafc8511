"""A run's folder: one command at a time, and the same settings on every resume."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec
from msgspec.structs import replace

from metaharness.core import storage, syncing
from metaharness.core.errors import CannotResume, InputError
from metaharness.core.options import GRANTS, Options, Reading, flag
from metaharness.core.types import Files, Record
from metaharness.harness.trees import read_stored
from metaharness.models.identity import agrees, without_origin
from metaharness.run.layout import DEMO_RUN, LOCK, MANIFEST, RUNS, candidate_folder
from metaharness.run.results import is_dry
from metaharness.traces.reader import read_outcome, read_trace

MOVED = 'if the server only moved, set `server = "ITS OLD ADDRESS"` in the model\'s table'
BOUNDS = {"edit", "keep"}  # among the settings of a search only when they are given
_MENDABLE = {"model", "role", "tasks", *GRANTS, *Reading.__dataclass_fields__}
_NOT_OPTIONS = "harness", "data", "recording", "coding agent"
_FILES_OF_A_START = {LOCK, ".gitignore", "run.partial"}
EDITION = 1  # of the shipped harnesses. The first release's was 0


class Given(Record, frozen=True):
    """What the latest command named, so that a later one need not be told again."""

    tasks: str
    models: tuple[str, ...]
    roles: tuple[str, ...]
    harness: str = ""
    private: bool = True  # git does not track the tasks, so what is learned stays out of it


class Trainee(Record, frozen=True):
    """What a training run trains, and on what, by the names that people know."""

    model: str  # that its weights first came from
    tasks: str


class Manifest(Record, frozen=True):
    id: str
    command: str
    settings: dict[str, Any]
    given: Given | None = None
    task_ids: str = ""  # a hash of them, with their splits
    apart: str = ""  # what else went into the folder's name
    heeds_reasoning: bool = False  # the first release asked every model for a written thought
    holds_dot_files: bool = False  # at first, no harness did
    program: str = ""  # the user's own folder of its program, from the run's
    packages: str = ""  # a hash of that program's packages and variables
    edition: int = 0  # when it began. A shipped harness's name keeps the meaning that it had then
    trainee: Trainee | None = None


def read_manifest(folder: Path) -> Manifest:
    manifest: Manifest = storage.load(folder / MANIFEST, Manifest)
    return manifest


def is_former(folder: Path, harness: object = None) -> bool:
    """Whether the folder's run began under the former edition; if given, with that `harness`."""
    if not (folder / MANIFEST).is_file() or (old := read_manifest(folder)).edition:
        return False
    return harness is None or old.settings.get("harness") == harness


def run_holding(path: Path) -> tuple[Path, Manifest] | None:
    """The nearest run's folder at or above `path`."""
    for folder in (path, *path.parents):
        if (folder / MANIFEST).is_file():
            return folder, read_manifest(folder)
    return None


def folder_named(name: str | Path) -> Path:
    """A run in the default folder goes by its name alone. ./NAME is always the path."""
    path = Path(name).expanduser()
    holds_runs = (path / MANIFEST).is_file() or any(path.glob(f"*/{MANIFEST}"))
    is_path = holds_runs or str(name).startswith(".") or not (RUNS / path).is_dir()
    return path if is_path else RUNS / path


def known_runs() -> list[str]:
    """The names of those in the default folder."""
    found = *RUNS.glob(f"*/{MANIFEST}"), *RUNS.glob(f"*/{DEMO_RUN}/{MANIFEST}")
    return [path.relative_to(RUNS).parts[0] for path in found]


def in_use(folder: Path) -> bool:
    """Whether a command holds the folder. Unlike `claim`, this writes nothing."""
    with suppress(FileNotFoundError), (folder / LOCK).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])


@contextmanager
def claim(
    folder: Path, command: str, settings: dict[str, Any], trainee: Trainee | None = None
) -> Iterator[None]:
    """Hold a folder that is new, or holds a run of this command with these settings."""
    with holding(folder, command, settings) as manifest:
        check_resume(folder, manifest.settings, as_stored(settings))
        storage.save(folder / MANIFEST, replace(manifest, settings=settings, trainee=trainee))
        yield


@contextmanager
def holding(folder: Path, command: str, settings: dict[str, Any]) -> Iterator[Manifest]:
    """Lock a folder that is new or holds a run of this command, and give its manifest."""
    assert not is_dry.get(), "A command must call `end_if_dry` before it claims a folder."
    settings = as_stored(settings)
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
            storage.save(
                folder / MANIFEST,
                Manifest(
                    secrets.token_hex(8),
                    command,
                    settings,
                    heeds_reasoning=True,
                    holds_dot_files=True,
                    edition=EDITION,
                ),
            )
        if (manifest := read_manifest(folder)).command != command:
            raise InputError(f"{folder} holds a run of `{manifest.command}`. Choose another --out.")
        if manifest.settings != settings and _is_blank(folder):
            mended = {n: v for n, v in settings.items() if n in _MENDABLE or "." in n}
            manifest = replace(manifest, settings=manifest.settings | mended)
        yield manifest
    finally:
        syncing.finish()
        lock.release()


def _is_blank(folder: Path) -> bool:
    """With no result yet, a model, a grader or a recipe's key can be mended, and replies kept."""
    outcomes = map(read_outcome, folder.glob("**/episodes/*/*.jsonl"))
    scored = any(outcome and outcome.score is not None for outcome in outcomes)
    learned = "**/learning/*.jsonl", "checkpoints/*", "model/*"
    return not (scored or any(any(folder.glob(pattern)) for pattern in learned))


def with_dropped(old: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """To leave out a setting that the run had is to change it."""
    return dict.fromkeys(old.keys() & {*BOUNDS, *GRANTS}) | settings


def check_resume(
    folder: Path, old: dict[str, Any], settings: dict[str, Any], harness: Files | None = None
) -> None:
    for name, value in with_dropped(old, settings).items():
        if not agrees(before := old.get(name), value):
            what = f"the {name}" if name in _NOT_OPTIONS else flag(name)
            what = name if "." in name else what  # a key of a training recipe
            change = f"{what} has changed from {_shown(before)} to {_shown(value)}"
            if name == "harness":
                change = f"the harness has changed{_files_changed(folder, harness)}"
            elif name == "tasks" and before and before[0] == value[0]:
                change = "--tasks has changed in its rows, its files or its code"
            elif name == "role" and before:
                role = min(r for r in before | value if not agrees(before.get(r), value.get(r)))
                models = _shown(before.get(role)), _shown(value.get(role))
                change = "--role {} has changed from {} to {}".format(role, *models)
            change = f"{folder} cannot resume, as {change}"
            anew = f"start anew with another {'--name' if folder == _named(settings) else '--out'}"
            moved = without_origin(before) == without_origin(value) and "server" in str(value)
            raise CannotResume(change, f"{anew}; or, {MOVED}" if moved else anew)


def _named(settings: dict[str, Any]) -> Path | None:
    return RUNS / settings["name"] if settings.get("name") else None


def _files_changed(folder: Path, harness: Files | None) -> str:
    for kept in (folder / "harness", candidate_folder(folder, 0) / "harness"):
        if harness is not None and kept.is_dir():
            old = read_stored(kept)
            names = sorted(name for name in old | harness if old.get(name) != harness.get(name))
            return f", in {', '.join(names[:10])}" if names else ""
    return ""


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def settings_of(origin: tuple[Path, Manifest] | None, trace: Path | None = None) -> dict[str, Any]:
    """A run's options, by name. Of several models, the one that played `trace`."""
    if not origin or not (given := origin[1].given):
        return {}
    settings, model = origin[1].settings, given.models[0]
    if trace and (spec := read_trace(trace).start.spec):
        identities = [settings["model"], *settings.get("also_model", ())]
        pairs = zip(identities, given.models, strict=True)
        model = next((name for each, name in pairs if agrees(spec.models["policy"], each)), model)
    named = {"tasks": given.tasks, "model": model, "models": given.models, "role": given.roles}
    names = *Options().fixed(), *Reading.__dataclass_fields__, *GRANTS
    return {name: settings[name] for name in names if name in settings} | named
