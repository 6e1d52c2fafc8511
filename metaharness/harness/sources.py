"""Finds the harness that a user names, and the memory that travels with it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tomlkit

from metaharness.agent.blueprint import MANIFESTS, NO_SETTINGS, Blueprint, load_blueprint
from metaharness.agent.memory import bank_in, examples_in
from metaharness.core import keys
from metaharness.core.errors import BrokenHarness, InputError, log, nearest
from metaharness.core.types import Files, TaskSet
from metaharness.harness.gathering import FileStore, InGit, OnDisk, gather
from metaharness.harness.leaving_out import unused
from metaharness.harness.names import MEMORY, is_hidden
from metaharness.harness.repository import (
    TAGS,
    find_object,
    find_repository,
    memory_of,
    project_root,
)
from metaharness.harness.trees import check_harness, check_snapshot, read_folder, tree_hash

FORMER = "@0.1"  # after a shipped name: that harness as the first release had it
_ADDED_SINCE = re.compile(rb"^(\[context\]\nstride = \d+\n\n|stride = \d+\n)", re.MULTILINE)


@dataclass(frozen=True)
class Tree:
    files: Files = field(default_factory=dict)

    @cached_property
    def hash(self) -> str:
        return tree_hash(self.files)


@dataclass(frozen=True)
class Harness(Tree):
    # Where the user's folder has a link, to another of the harness's files or folders.
    links: dict[str, str] = field(default_factory=dict, compare=False)
    name: str = field(default="", compare=False)  # as the user gave it, if they did
    # Of a shipped one that has changed: what its name once meant, and stored runs may hold.
    former: "Harness | None" = field(default=None, compare=False)

    @property
    def blueprint(self) -> Blueprint:
        return load_blueprint(self.files)

    @property
    def is_program(self) -> bool:
        return bool(self.blueprint.settings.program.command)

    @property
    def has_foreign_code(self) -> bool:
        """Whether it runs a program, or any Python that did not ship with metaharness."""
        if self.blueprint.agent:  # all of its code runs in the task's container
            return False
        return self.is_program or any(
            name.endswith(".py") and (name, data) not in _shipped_files()
            for name, data in self.files.items()
        )

    def lessons_in(self, memory: Tree) -> int:
        return len(bank_in(memory.files, self.blueprint.settings.bpe).lessons)

    def with_setting(self, name: str, value: Any) -> "Harness":
        """`name` is TABLE.KEY in harness.toml."""
        table, _, key = name.partition(".")
        document = tomlkit.parse(self.files.get("harness.toml", NO_SETTINGS).decode("utf-8-sig"))
        document.setdefault(table, tomlkit.table())[key] = value
        return Harness(self.files | {"harness.toml": tomlkit.dumps(document).encode()})


def shipped_folder() -> Path:
    in_wheel = Path(__file__).parent / "shipped"
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "harnesses"


def shipped() -> dict[str, Path]:
    manifests = sorted(shipped_folder().glob("*/harness.toml"))
    return {path.parent.name: path.parent for path in manifests}


@cache
def _shipped_files() -> frozenset[tuple[str, bytes]]:
    return frozenset(item for path in shipped().values() for item in read_folder(path).items())


def load_harness(
    name: str, memory_folder: Path | None = None, tasks: TaskSet | None = None
) -> tuple[Harness, Tree]:
    """A folder, a shipped name, a git revision or REV:PATH, checked but not run.

    Secrets and what git ignores are left out, and so is what `tasks` are made from.
    """
    keys.remember()
    with named(name):
        harness, own = _find(name, tasks)
        check_harness(harness.files)
        settings = harness.blueprint.settings
    with named(f"--memory {memory_folder}" if memory_folder else name):
        memory = read_memory(memory_folder) if memory_folder else own
        check_snapshot(memory)
        bank_in(memory, settings.bpe)
        examples_in(memory)
    return harness, Tree(memory)


def with_memory(harness: Files, memory: Files) -> Files:
    """The folder that `load_harness` reads back as both."""
    return harness | {MEMORY + path: data for path, data in memory.items()}


@contextmanager
def named(name: str) -> Iterator[None]:
    """Say which harness is the broken one."""
    try:
        yield
    except BrokenHarness as error:
        raise BrokenHarness(f"{name}: {error}") from None


def _find(name: str, tasks: TaskSet | None) -> tuple[Harness, Files]:
    path = Path(name).expanduser()
    # Any folder of a project may hold a CLAUDE.md, so that alone hides no shipped harness.
    marks = ["harness.toml"] if name in shipped() else MANIFESTS
    if any((path / mark).is_file() for mark in marks):
        return _read(name, OnDisk(path), tasks)
    if name in shipped():
        harness, own = _read(name, OnDisk(shipped()[name], own=False), None)
        settings = _ADDED_SINCE.sub(b"", harness.files["harness.toml"])
        former = Harness(harness.files | {"harness.toml": settings}, name=name + FORMER)
        return replace(harness, former=None if former == harness else former), own
    if (today := name.removesuffix(FORMER)) in shipped():
        harness, own = _find(today, None)
        return harness.former or harness, own
    if path.exists():
        raise InputError(
            f"{name} is not a folder with a harness.toml, CLAUDE.md or AGENTS.md. "
            "`metaharness init` makes one."
        )
    if (repo := find_repository(Path.cwd())) and (tree := find_object(repo, name)):
        if not repo.git.ls_tree("--full-tree", tree, *MANIFESTS):
            raise InputError(f"{name} has no harness.toml at its top. Name a folder as REV:PATH.")
        whole = find_object(repo, name.partition(":")[0]) or tree
        harness, own = _read(name, InGit(repo, whole, folder_of(name), tree), tasks)
        return harness, memory_of(repo, name) or own
    if repo and find_object(repo, f"{TAGS}/{name}"):
        raise InputError(f"{name!r} is no git revision. Did you mean '{TAGS}/{name}'?")
    raise InputError(
        f"{name!r} is no folder, git revision or shipped harness. {nearest(name, shipped())}"
    )


def folder_of(name: str) -> Path:
    """Where a harness lies, or would if its revision were checked out."""
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    inner = name.partition(":")[2]
    start = Path.cwd() if inner.startswith(("./", "../")) else project_root()  # as git reads it
    return Path(os.path.normpath(start.resolve() / inner))


def _read(name: str, store: FileStore, tasks: TaskSet | None) -> tuple[Harness, Files]:
    """The harness, and the memory that lies with it."""
    found = gather(store, tasks.sources if tasks else ())
    code = set(map(Path.resolve, tasks.code.files if tasks and tasks.code else ()))
    modules = [own for own, path in found.origins.items() if path in code]
    theirs = unused(found.files, modules) if modules else set()
    if tasks and (names := sorted({*found.left_out, *theirs} - {".metaharness", "traces"})):
        listed = ", ".join(names[:10]) + (", and more" if len(names) > 10 else "")
        log.info(
            f"Left out of the harness '{name}': {listed}. A harness holds no secret, none of the "
            "tasks' files, and nothing that git ignores."
        )
    files = {path: data for path, data in found.files.items() if path not in theirs}
    return Harness(files, found.links, name), found.memory


def former_hashes(harness: Harness, name: str) -> set[str]:
    """A harness once held no dot-file. The first release took all else that its folder had."""
    hashes = {harness.hash, tree_hash({n: d for n, d in harness.files.items() if not is_hidden(n)})}
    with suppress(BrokenHarness, OSError):
        whole = read_folder(Path(name).expanduser()) if name else harness.files
        hashes.add(tree_hash({n: d for n, d in whole.items() if not n.startswith(MEMORY)}))
    return hashes


def read_proposal(folder: Path) -> Files:
    """By the rules for a user's folder, but that a link is refused."""
    return gather(OnDisk(folder, own=False)).files


def read_memory(folder: Path) -> Files:
    if not folder.is_dir():
        raise InputError(f"--memory names {folder}, and there is no such folder.")
    return read_folder(folder)
