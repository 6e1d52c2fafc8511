"""Finds the search, the candidate or the evaluation that a user names."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import git

from metaharness import storage
from metaharness.errors import InputError, nearest
from metaharness.evaluation.evaluate import RESULT, EvalResult
from metaharness.evaluation.folder import MANIFEST, RUNS, Manifest, run_holding
from metaharness.evaluation.learning import snapshot_folder
from metaharness.evaluation.measurement import Measurement
from metaharness.harness.repository import TAGS, find_repository, memory_of, read_tree
from metaharness.harness.trees import read_folder
from metaharness.search.lineage import read_annotations
from metaharness.search.population import RECORD, candidate_folder
from metaharness.search.records import Candidate, SearchResult, last_winner
from metaharness.types import Files

TRIALS = "gate", "ablate", "transfer"  # their runs hold an evaluation of each harness


@dataclass(frozen=True)
class Entry:
    """A harness and how it did."""

    name: str
    harness: Files
    memory: Files
    measurement: Measurement | None  # a candidate's is on dev
    folder: Path | None  # of its traces, if they are on this machine
    candidate: Candidate | None = None
    caveat: str = ""  # why its score, or its use, needs care


@dataclass(frozen=True)
class Search:
    name: str
    candidates: dict[int, Candidate]
    result: SearchResult | None
    folder: Path | None
    files: Callable[[Candidate], tuple[Files, Files]]  # its harness and its memory

    def entry(self, which: str) -> Entry:
        # A resume that is under way can have a newer leader than the one that the verdict is on.
        judged = self.candidates.get(self.result.best.number) if self.result else None
        best = judged or last_winner(self.candidates)
        valid = {str(number): each for number, each in self.candidates.items() if each.commit}
        valid |= {"best": best, "baseline": self.candidates[0]}
        for each in self.candidates.values():
            if each.problem and str(each.number) == which:
                raise InputError(f"{self.name}/{which} was turned down: {each.problem}")
        if which not in valid:
            raise InputError(f"{self.name} has no candidate {which}. {nearest(which, valid)}")
        candidate = valid[which]
        folder = self.folder and candidate_folder(self.folder, candidate.number)
        name = f"{self.name}/{candidate.number}"
        verdict = self.result.verdict if self.result and candidate is judged else "none"
        caveat = (
            f"its verdict on test is {verdict}"
            if candidate.number and verdict != "improved"
            else ""
        )
        return Entry(name, *self.files(candidate), candidate.dev, folder, candidate, caveat)


def load_search(name: str) -> Search:
    if search := _find_search(name):
        return search
    raise InputError(f"{name} is no search's folder or name. {nearest(name, known_searches())}")


def load_entry(name: str) -> Entry:
    """An evaluation's folder, SEARCH/N, or a search alone for its best candidate."""
    origin = run_holding(Path(name)) if Path(name, "harness").is_dir() else None
    if _command_in(Path(name)) in ("eval", "rescore") or (origin and origin[1].command in TRIALS):
        return _evaluation(Path(name), origin[0] if origin else Path(name))
    if search := _find_search(name):
        return search.entry("best")
    if command := _command_in(Path(name)):
        raise InputError(f"{name} holds a run of `{command}`, which is no evaluation or search.")
    head, _, which = name.rstrip("/").rpartition("/")
    if head and (search := _find_search(head)):
        return search.entry(which)
    raise InputError(
        f"{name} is no run's folder, search or SEARCH/N. {nearest(name, known_searches())}"
    )


def is_search(name: str) -> bool:
    return _find_search(name) is not None


def known_searches() -> list[str]:
    """Those with tags here, and those in the default folder that have none."""
    repo = find_repository(Path.cwd())
    tags = repo.git.tag("--list", f"{TAGS}/*/0").split() if repo else []
    own = (path.parent for path in RUNS.glob(f"*/{MANIFEST}") if (path.parent / ".git").exists())
    return sorted([*(tag.split("/")[1] for tag in tags), *map(str, own)])


def _command_in(folder: Path) -> str | None:
    manifest = folder / MANIFEST
    return storage.load(manifest, Manifest).command if manifest.is_file() else None


def _find_search(name: str) -> Search | None:
    for folder in (Path(name), RUNS / name):
        if _command_in(folder) == "search":
            return _from_folder(folder)
    repo = find_repository(Path.cwd())
    return _from_tags(repo, name.removeprefix(f"{TAGS}/")) if repo else None


def _from_folder(folder: Path) -> Search:
    records = (storage.load(path, Candidate) for path in folder.glob(f"candidates/*/{RECORD}"))
    candidates = {each.number: each for each in sorted(records, key=lambda each: each.number)}
    if not candidates:
        raise InputError(f"The search in {folder} has no candidate yet. Run it again to go on.")
    result = storage.load(folder / RESULT, SearchResult) if (folder / RESULT).exists() else None

    def files(candidate: Candidate) -> tuple[Files, Files]:
        memory = read_folder(snapshot_folder(folder, candidate.memory)) if candidate.memory else {}
        return read_folder(candidate_folder(folder, candidate.number) / "harness"), memory

    return Search(str(folder), candidates, result, folder, files)


def _from_tags(repo: git.Repo, name: str) -> Search | None:
    annotations = read_annotations(repo, name)
    if not annotations:
        return None
    if annotations[0].candidate.number != 0:
        raise InputError(f"The tag {TAGS}/{name}/0 is missing. Fetch all of the search's tags.")
    result, folder = annotations[0].result, None
    if result and (manifest := Path(result.run_dir) / MANIFEST).is_file():
        folder = (
            manifest.parent if storage.load(manifest, Manifest).id == annotations[0].run else None
        )

    def files(candidate: Candidate) -> tuple[Files, Files]:
        memory = memory_of(repo, f"{TAGS}/{name}/{candidate.number}")
        return read_tree(repo.commit(candidate.commit).tree), memory or {}

    candidates = {each.candidate.number: each.candidate for each in annotations}
    return Search(name, candidates, result, folder, files)


def _evaluation(folder: Path, run_folder: Path) -> Entry:
    if not (folder / RESULT).exists():
        raise InputError(f"The evaluation in {folder} has no result yet. Run it again to go on.")
    result = storage.load(folder / RESULT, EvalResult)
    harness = read_folder(folder / "harness")
    memory = read_folder(snapshot_folder(run_folder, result.memory))
    caveat = "it learned from its own tasks" if result.online or result.seen else ""
    return Entry(str(folder), harness, memory, result.measurement, folder, caveat=caveat)
