"""Finds the folder that a command means: a new one, or an earlier one whose results hold."""

import dataclasses
import os
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from metaharness import config
from metaharness.core import storage
from metaharness.core.errors import CannotResume, InputError, log
from metaharness.core.options import GRANTS, flag
from metaharness.core.types import GRADER
from metaharness.harness.repository import find_repository
from metaharness.harness.sources import Harness, Tree, former_hashes
from metaharness.models.identity import agrees, without_origin
from metaharness.run import staleness
from metaharness.run.division import remember_division
from metaharness.run.folder import (
    BOUNDS,
    MOVED,
    Given,
    Manifest,
    as_stored,
    check_resume,
    holding,
    is_former,
    read_manifest,
    with_dropped,
)
from metaharness.run.layout import MANIFEST, RUNS
from metaharness.run.setup import Setup
from metaharness.run.spending import replies_under


@dataclass(frozen=True)
class Claim:
    """A run as a command describes it."""

    setup: Setup
    command: str
    settings: dict[str, Any]
    harness: str = ""  # as the user named it
    memory: Tree = field(default_factory=Tree)  # the one that it starts from
    apart: str | None = None  # also goes into the folder's name, but may change on a resume
    harnesses: Sequence[Harness] = ()  # those that `settings` name

    @cached_property
    def task_ids(self) -> str:
        return storage.digest(sorted((t.id, t.split) for t in self.setup.task_set.tasks))[:16]

    def differences(self, old: Manifest) -> set[str]:
        settings, new = self.migrated(old), with_dropped(old.settings, as_stored(self.settings))
        return {n for n, v in new.items() if not agrees(settings.get(n), v)}

    @cached_property
    def _former_hashes(self) -> list[set[str]]:
        return [former_hashes(each, self.harness) for each in self.harnesses]

    def is_read_anew(self, old: Manifest) -> bool:
        """Whether the run had these very folders, when other rules chose a harness's files."""
        hashes = old.settings.get("harness")
        if old.holds_dot_files or not self.harnesses or hashes == self.settings["harness"]:
            return False
        if self.command != "search" and not self.setup.task_set.replayable:
            return False
        pairs = zip(
            hashes if isinstance(hashes, list) else [hashes], self._former_hashes, strict=False
        )
        return all(hash in former for hash, former in pairs)

    @property
    def packages(self) -> str:
        """A grid and the user's own run take any harness, so there each arm has its own."""
        return "" if self.command in ("run", "grid") else self.setup.programs.packages

    def changed_input(self, folder: Path, old: Manifest) -> str | None:
        """The first release recorded no packages, and its results stand."""
        if old.packages and old.packages != self.packages:
            return "A package or a variable of the program"
        return staleness.changed_input(folder, self.setup.task_set)

    def migrated(self, old: Manifest) -> dict[str, Any]:
        """A run of the first release did not record its servers, and is taken to have had these."""
        settings = dict(old.settings)
        if self.is_read_anew(old):
            settings["harness"] = self.settings["harness"]
        named = old.given.models if old.given and not old.task_ids else ()
        if named != tuple(self.setup.model_names) and config.model_tables().keys() & set(named):
            settings["model"] = settings["model"] | {"server": f"that of {named[0]}"}
        return settings

    def can_regrade(self, old: Manifest) -> bool:
        """Whether it holds the same tasks, whatever has become of their labels and their code."""
        task_set, (name, fingerprint) = self.setup.task_set, old.settings["tasks"]
        same = old.task_ids == self.task_ids or fingerprint == task_set.fingerprint
        return task_set.replayable and name == task_set.name and same


def as_begun(wanted: Claim, parent: Path | None = None) -> Claim:
    """The claim with the former editions of shipped harnesses, if it means a run that has those."""
    if not any(each.former for each in wanted.harnesses):
        return wanted
    harnesses = [each.former or each for each in wanted.harnesses]
    hashes = [each.hash for each in harnesses]
    named = hashes if isinstance(wanted.settings["harness"], list) else hashes[0]
    settings = wanted.settings | {"harness": named}
    former = dataclasses.replace(wanted, settings=settings, harnesses=harnesses)
    if folder := _named_folder(wanted, parent):
        return former if is_former(folder, named) else wanted
    for _, old in earlier_runs(parent or RUNS, "" if parent else f"{wanted.command}-"):
        own = wanted if old.edition else former
        if own.differences(old) <= ({"tasks"} if own.can_regrade(old) else set()):
            return own
    return wanted


def edition_in(folder: Path, harness: Harness) -> Harness:
    """A shipped harness as it was when that folder's run began, so that no reply is bought anew."""
    if not (harness.former and is_former(folder)):
        return harness
    log.info(
        f"{harness.name} has changed since {folder} began, which goes on with "
        f"{harness.former.name}. A run with another --out has today's."
    )
    return harness.former


def _named_folder(wanted: Claim, parent: Path | None) -> Path | None:
    out, name = wanted.setup.options.out, wanted.settings.get("name")
    return Path(out or RUNS / str(name)) if (out or name) and not parent else None


@contextmanager
def resume(
    wanted: Claim, parent: Path | None = None
) -> Iterator[tuple[Path, Manifest, list[Path]]]:
    """Hold the run's folder, and give it with its manifest and its elders.

    Those are runs that differ only in their tasks or their grading, and lend their replies. With no
    name or `--out`, or inside a `parent`, the folder is found again by its settings.
    """
    setup, elders = wanted.setup, list[Path]()
    if not (folder := _named_folder(wanted, parent)):
        folder, elders = _find(wanted, parent or RUNS, "" if parent else f"{wanted.command}-")
    with holding(folder, wanted.command, wanted.settings) as old:
        _bring_up_to_date(folder, old, wanted)
        private = setup.is_private(find_repository(Path.cwd()), wanted.memory.files)
        named = setup.tasks_name, (*setup.model_names,), (*setup.options.role,), wanted.harness
        program, granted = setup.programs.folder, wanted.settings.keys() & GRANTS
        if granted and not program and wanted.command != "run":
            log.warning(f"Only a [program] is given {flag(min(granted))}, and this run has none.")
        manifest = replace(
            _heeding_reasoning(folder, old, setup),
            settings=wanted.settings,
            given=Given(*named, private),
            task_ids=wanted.task_ids,
            apart=wanted.apart or "",
            holds_dot_files=True,
            program=os.path.relpath(program, folder.resolve()) if program else "",
            packages=wanted.packages,
        )
        storage.save(folder / MANIFEST, manifest)
        remember_division(setup.task_set)
        with staleness.recording_inputs(folder, setup.task_set):
            yield folder, manifest, elders


def _heeding_reasoning(folder: Path, old: Manifest, setup: Setup) -> Manifest:
    """An earlier run goes on with the prompts that it paid for, unless those were declined."""
    if old.heeds_reasoning or not setup.reasons:
        return old
    if not any(each.reply.finish == "refusal" for each in replies_under(folder)):
        return old
    log.info(
        "The model declined prompts that asked for a written thought, so the episodes are played "
        f"again without. The earlier ones are in {staleness.set_aside(folder)}."
    )
    return replace(old, heeds_reasoning=True)


def _bring_up_to_date(folder: Path, old: Manifest, wanted: Claim) -> None:
    settings, new = wanted.migrated(old), as_stored(wanted.settings)
    relabelled = settings["tasks"] != new["tasks"]
    if relabelled and wanted.can_regrade(old):
        settings["tasks"] = new["tasks"]
    check_resume(folder, settings, new, wanted.harnesses[0].files if wanted.harnesses else None)
    changed = wanted.changed_input(folder, old)
    if changed and not wanted.setup.task_set.replayable:
        raise CannotResume(f"{folder} cannot resume, as {changed} has changed")
    if wanted.is_read_anew(old) and wanted.command == "search":
        log.warning(
            "A harness now holds other files of its folder, such as dot-files. This search goes on "
            "with the baseline that it began with; one with another --name starts from today's."
        )
    elif wanted.is_read_anew(old):
        changed = changed or "The rule for which files a harness holds"
    if changed or relabelled:
        log.info(
            f"{changed or 'A label or the grading'} has changed, so the episodes are played again, "
            f"with the recorded replies. The earlier ones are in {staleness.set_aside(folder)}."
        )


def _find(wanted: Claim, parent: Path, prefix: str) -> tuple[Path, list[Path]]:
    """The folder of this very run, and its elders, the latest first."""
    elders, moved, bounded = dict[Path, Manifest](), None, None
    lenders = []  # with another grader, so never this very run
    others = set()  # one whose harness was read anew is still named for the hash that it had
    for folder, old in earlier_runs(parent, prefix):
        if old.settings.get("harness") != wanted.settings.get("harness"):
            others.add(folder)
        if not (differences := wanted.differences(old) - {"tasks"}):
            elders[folder] = old
        elif lends(old, wanted):
            lenders.append(folder)
        elif differences <= BOUNDS:
            bounded = folder
        elif all(
            without_origin(old.settings.get(n)) == without_origin(wanted.settings.get(n))
            for n in differences
        ):
            moved = folder if "server" in str(old.settings["model"]) else moved
    own = {folder: old for folder, old in elders.items() if _is_for(wanted.apart, folder, old)}
    task_set = wanted.setup.task_set
    current = [
        folder
        for folder, old in own.items()
        if not (wanted.differences(old) or wanted.changed_input(folder, old))
    ]
    if wanted.command == "search":  # its proposals were paid for, so it is graded again in place
        current += [folder for folder, old in own.items() if wanted.can_regrade(old)]
    if task_set.real:  # a new run would take its actions again, so the old one must say why
        current += [folder for folder, old in own.items() if not wanted.differences(old)]
    if current:
        return current[0], [folder for folder in elders if folder != current[0]] + lenders
    if moved and not elders:
        log.info(f"{moved} is this run with another server, so this is a new one. Or, {MOVED}.")
    if bounded:
        log.warning(f"{bounded} is this search with another --edit or --keep. This is a new one.")
    name = storage.digest(wanted.settings, wanted.apart)[:8]
    while (folder := parent / f"{prefix}{name}") in elders or folder in others:
        name = storage.digest(name)[:8]
    return folder, [*elders, *lenders]


def lends(old: Manifest, wanted: Claim, but: Set[str] = frozenset()) -> bool:
    """Whether that run differs only in its tasks or their grading, and so has replies of use."""
    before, now = (each.settings.get("role", {}) | {GRADER: None} for each in (old, wanted))
    differences = wanted.differences(old) - but
    return differences <= {"tasks", "grader", "rubric", "role"} and agrees(before, as_stored(now))


def earlier_runs(parent: Path, prefix: str) -> Iterator[tuple[Path, Manifest]]:
    manifests = parent.glob(f"{prefix}{'[0-9a-f]' * 8}/{MANIFEST}")
    for path in sorted(manifests, key=lambda path: -path.stat().st_mtime):
        with suppress(InputError):  # a damaged run is no reason to refuse another
            yield path.parent, read_manifest(path.parent)


def _is_for(apart: str | None, folder: Path, old: Manifest) -> bool:
    named_for_it = folder.name.endswith(storage.digest(old.settings, apart)[:8])
    return apart is None or old.apart == apart or named_for_it
