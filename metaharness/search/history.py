"""Finds the search, the candidate or the evaluation that a user names."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import git
from msgspec.structs import replace

from metaharness.core import storage
from metaharness.core.errors import InputError, nearest
from metaharness.core.types import Files
from metaharness.harness.repository import TAGS, find_repository, memory_of, project_root, read_tree
from metaharness.harness.trees import is_run, read_checked, read_stored
from metaharness.run.folder import Manifest, folder_named, known_runs, read_manifest, run_holding
from metaharness.run.layout import COLUMNS, DEMO_RUN, RESULT, RUNS, candidate_folder
from metaharness.run.measurement import Measurement
from metaharness.run.results import EvalResult
from metaharness.run.snapshots import read_snapshot
from metaharness.search.keeping import RECORD, kept_harness, kept_memory
from metaharness.search.lineage import conditions_of, name_of, read_annotations, run_folder_of
from metaharness.search.records import Candidate, Conditions, Origin, SearchResult, best_of
from metaharness.search.result import with_caveats

TRIALS = "gate", "ablate", "transfer", "grid"  # their runs hold an evaluation of each harness


@dataclass(frozen=True)
class Family:
    """What a harness came from, which `promote` needs to tell its change from the user's."""

    harnesses: Callable[[Path], list[Files]] = lambda folder: []  # for a folder; the baseline first
    memories: tuple[str, ...] = ("",)  # hashes, from that of the starting memory on
    private: bool = True  # git does not track the tasks
    folder: Path | None = None  # that its run was given as the harness, if that is here


@dataclass(frozen=True)
class Entry:
    """A harness and how it did."""

    name: str
    harness: Files
    read_memory: Callable[[], Files]  # a colleague's clone may have the tags without it
    measurement: Measurement | None  # a candidate's is on dev
    folder: Path | None  # of its traces, if they are on this machine
    candidate: Candidate | None = None
    caveat: str = ""  # why its score, or its use, needs care
    family: Family = Family()
    search: "Search | None" = None

    @property
    def origin(self) -> Origin | None:
        return self.search.candidates[0].origin if self.search else None

    @cached_property
    def memory(self) -> Files:
        return self.read_memory()


@dataclass(frozen=True)
class Search:
    name: str
    candidates: dict[int, Candidate]
    result: SearchResult | None
    folder: Path | None
    harness: Callable[[Candidate], Files]
    memory: Callable[[Candidate], Files]
    first_memory: str  # its hash
    private: bool
    tagged_as: str  # NAME in mh/NAME/N
    conditions: Conditions | None

    @property
    def family(self) -> Family:
        valid = [each for each in self.candidates.values() if each.commit]
        memories = self.first_memory, *(each.memory for each in valid)
        named = _named_folder(read_manifest(self.folder)) if self.folder else None
        return Family(lambda folder: list(map(self.harness, valid)), memories, self.private, named)

    def entry(self, which: str) -> Entry:
        best = best_of(self.candidates, self.result)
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
        caveat = _caveat(self.result if candidate is best else None) if candidate.number else ""
        harness, memory = self.harness(candidate), partial(self.memory, candidate)
        dev, family = candidate.dev, self.family
        return Entry(name, harness, memory, dev, folder, candidate, caveat, family, self)


def _named_folder(manifest: Manifest) -> Path | None:
    name = manifest.given.harness if manifest.given else ""
    return Path(name).expanduser() if name and Path(name).expanduser().is_dir() else None


def _caveat(result: SearchResult | None) -> str:
    if not result or result.gain is None:
        said = ["it has no verdict on test.", *(result.caveats if result else ())]
    elif result.verdict != "improved":
        said = [f"its verdict on test is {result.verdict}.", *result.caveats]
    else:
        said = ["its gain on test needs care.", *result.caveats] if result.caveats else []
    return " ".join(said).removesuffix(".")


def load_search(name: str) -> Search:
    if search := _find_search(name):
        return search
    if command := _command_in(folder_named(name)):
        raise InputError(
            f"{name} is a run of `{command}`, and no search. To read it: metaharness view {name}"
        )
    raise InputError(f"{name} is no search's folder or name. {nearest(name, known_searches())}")


def load_entry(name: str) -> Entry:
    """An evaluation's name or folder, SEARCH/N, or a search alone for its best candidate."""
    if entry := _find_evaluation(Path(name)):
        return entry
    if search := _find_search(name):
        return search.entry("best")
    if entry := _find_evaluation(folder := folder_named(name)):
        return entry
    if command := _command_in(folder):
        cells = " ".join(sorted(map(str, folder.glob(f"{COLUMNS}/*/arms/*"))))
        hint = f" Name one of its cells: {cells}" if cells else ""
        raise InputError(
            f"{name} holds a run of `{command}`, which is no evaluation or search.{hint}"
        )
    head, _, which = name.rstrip("/").rpartition("/")
    if head and (search := _find_search(head)):
        return search.entry(which)
    known = {*known_searches(), *known_runs()}
    raise InputError(f"{name} is no run, search or SEARCH/N. {nearest(name, known)}")


def is_search(name: str) -> bool:
    return _find_search(name) is not None


def known_searches() -> list[str]:
    """Those with tags here, and those in the default folder that have none."""
    repo = find_repository(Path.cwd())
    tags = repo.git.tag("--list", f"{TAGS}/*/0").split() if repo else []
    own = (name for name in known_runs() if (RUNS / name / ".git").exists())
    return sorted({*(tag.split("/")[1] for tag in tags), *own})


def _command_in(folder: Path) -> str | None:
    if is_run(folder):
        return read_manifest(folder).command
    with suppress(InputError, OSError):  # a harness may have a run.json of its own
        return read_manifest(folder).command
    return None


def _find_search(name: str) -> Search | None:
    places = [Path(name), RUNS / name, folder_named(name) / DEMO_RUN]
    if name.startswith("search-"):  # one with no --name, whose folder is named for its settings
        unnamed = (each for each in RUNS.glob("search-*") if _command_in(each) == "search")
        places += [each for each in unnamed if _name_of(read_manifest(each)) == name]
    folder = next((each for each in places if _command_in(each) == "search"), None)
    if folder and any(folder.glob(f"candidates/*/{RECORD}")):
        return _from_folder(folder)
    # A search that was refused for its name leaves an empty folder of that name.
    repo = find_repository(Path.cwd())
    tagged = _from_tags(repo, name.removeprefix(f"{TAGS}/").rstrip("/")) if repo else None
    if folder and not tagged:
        raise InputError(f"The search in {folder} has no candidate yet. Run it again to go on.")
    return tagged


def _name_of(search: Manifest) -> str:
    return name_of(search.settings.get("name"), search.id)


def _from_folder(folder: Path) -> Search:
    records = (storage.load(path, Candidate) for path in folder.glob(f"candidates/*/{RECORD}"))
    candidates = {each.number: each for each in sorted(records, key=lambda each: each.number)}
    result = storage.load(folder / RESULT, SearchResult) if (folder / RESULT).exists() else None
    manifest = read_manifest(folder)
    name = _name_of(manifest)

    def repos() -> Iterator[git.Repo]:
        places = [folder, Path.cwd(), *([Path(result.repository)] if result else [])]
        return filter(None, map(find_repository, places))

    def harness(candidate: Candidate) -> Files:
        return kept_harness(folder, candidate, repos())

    def memory(candidate: Candidate) -> Files:
        own, hash = f"{name}/{candidate.number}", candidate.memory
        files = kept_memory(folder, own, hash, repos()) if hash else {}
        if files is None:
            raise InputError(f"The memory of {own} is damaged. Run the search again to mend it.")
        return files

    result, first_memory = _whole(result, candidates), manifest.settings["memory"]
    private = not manifest.given or manifest.given.private
    about = first_memory, private, name, conditions_of(manifest, project_root())
    return Search(str(folder), candidates, result, folder, harness, memory, *about)


def _from_tags(repo: git.Repo, name: str) -> Search | None:
    annotations = read_annotations(repo, name)
    if not annotations:
        return None
    if (first := annotations[0]).candidate.number != 0:
        raise InputError(f"The tag {TAGS}/{name}/0 is missing. Fetch all of the search's tags.")
    candidates = {each.candidate.number: each.candidate for each in annotations}
    result, folder = _whole(first.result, candidates), run_folder_of(repo, first)
    if result and folder:
        result = replace(result, run_dir=str(folder))

    def harness(candidate: Candidate) -> Files:
        return read_tree(repo, candidate.commit)

    def memory(candidate: Candidate) -> Files:
        return memory_of(repo, f"{TAGS}/{name}/{candidate.number}") or {}

    about = first.first_memory, first.private, name, first.conditions
    return Search(name, candidates, result, folder, harness, memory, *about)


def _whole(result: SearchResult | None, candidates: dict[int, Candidate]) -> SearchResult | None:
    """The first release stored no caveats."""
    if result and result.sealed is None and result.best.number in candidates:
        return with_caveats(result, candidates, max(len(result.model_gains), 1))
    return result


def _find_evaluation(folder: Path) -> Entry | None:
    origin = run_holding(folder) if (folder / "harness").is_dir() else None
    if _command_in(folder) in ("eval", "rescore") or (origin and origin[1].command in TRIALS):
        return _evaluation(folder, origin[0] if origin else folder)
    return None


def _evaluation(folder: Path, run_folder: Path) -> Entry:
    if not (folder / RESULT).exists():
        raise InputError(f"The evaluation in {folder} has no result yet. Run it again to go on.")
    result, manifest = storage.load(folder / RESULT, EvalResult), read_manifest(run_folder)
    if (harness := read_checked(folder / "harness", result.harness)) is None:
        raise InputError(f"{folder}/harness is damaged. Run its command again, which is free.")
    given, started_from = manifest.given, manifest.settings.get("memory", "")

    def harnesses(to: Path) -> list[Files]:
        """A trial's first harness and this one, or this one alone if that folder was evaluated."""
        for first in (run_folder / "before/harness", run_folder / "hunks/none/harness"):
            if first.is_dir():
                return [read_stored(first), harness]
        named = given and given.harness and Path(given.harness).expanduser().resolve()
        return [harness] if named == to.resolve() else []

    memories = (started_from,) if isinstance(started_from, str) else tuple(started_from)
    family = Family(harnesses, memories, not given or given.private, _named_folder(manifest))

    def memory() -> Files:
        return read_snapshot(run_folder, result.memory).files

    caveat = "it learned from its own tasks" if result.online or result.seen else ""
    return Entry(str(folder), harness, memory, result.measurement, folder, None, caveat, family)


def pair(first: str, second: str | None) -> tuple[Entry, Entry]:
    if second is not None:
        return load_entry(first), load_entry(second)
    if is_search(first):
        baseline, best = map(load_search(first).entry, ("baseline", "best"))
        if baseline.name == best.name:
            raise InputError(f"The best of {first} is its baseline. Name a candidate as SEARCH/N.")
        return baseline, best
    if parent := parent_of(after := load_entry(first)):
        return parent, after
    raise InputError(f"{first} has no parent. Name a second one to compare with.")


def parent_of(entry: Entry) -> Entry | None:
    if entry.candidate is None or entry.candidate.parent is None:
        return None
    return load_entry(f"{entry.name.rpartition('/')[0]}/{entry.candidate.parent}")
