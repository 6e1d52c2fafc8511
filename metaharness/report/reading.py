"""`log`, `show`, `diff` and `compare`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import git
from msgspec.structs import replace

from metaharness.core.errors import InputError, nearest
from metaharness.core.paths import without_paths
from metaharness.core.storage import file_name
from metaharness.core.types import Record
from metaharness.harness.repository import TAGS
from metaharness.harness.trees import text_diff
from metaharness.report.differences import differences
from metaharness.report.findings import Findings, verdict_of
from metaharness.report.index import GOAL
from metaharness.run.layout import name_in_file
from metaharness.run.measurement import (
    Cost,
    Measurement,
    Score,
    mean_cost,
    task_costs,
    unlike_prices,
)
from metaharness.run.statistics import Gain, paired_gain
from metaharness.search.history import (
    Entry,
    known_searches,
    load_entry,
    load_search,
    pair,
    parent_of,
)
from metaharness.search.keeping import RECORD
from metaharness.search.records import Candidate, Conditions, SearchResult, ancestry, best_of
from metaharness.traces.events import Start
from metaharness.traces.reader import read_start


class History(Record, frozen=True):
    name: str
    candidates: tuple[Candidate, ...]
    result: SearchResult | None
    conditions: Conditions | None = None  # the first release's tags have none

    def about(self) -> list[str]:
        """What the search ran with and began from, a line each."""
        origin = self.candidates[0].origin if self.candidates else None
        lines = [line for each in (self.conditions, origin) if each for line in each.lines()]
        writers = dict.fromkeys(without_paths(each.proposer) for each in self.candidates[1:])
        return lines + [f"Proposer: {each}" for each in writers if each.startswith("model ")]

    def best(self) -> int:
        candidates = {each.number: each for each in self.candidates}
        return best_of(candidates, self.result).number if candidates else 0

    def verdict(self) -> Findings:
        return verdict_of(self.result, self.candidates)


class Shown(Record, frozen=True):
    name: str
    candidate: Candidate | None
    measurement: Measurement | None
    files: tuple[str, ...]
    memory_files: tuple[str, ...]
    patch: str  # against the parent
    caveat: str


class Row(Record, frozen=True):
    name: str
    complete: bool
    score: Score | None
    episode: Cost | None  # like the gain, on the tasks that it shares with the first row
    gain: Gain | None  # over the first row, on the tasks that both played
    caveat: str
    against: Cost | None = None  # the first row's, on those tasks
    differences: tuple[str, ...] = ()  # from the first row, in all but the harness


class Flip(Record, frozen=True):
    task: str
    before: float
    after: float
    goal: str = ""  # its text, if its trace is here and it is not of test


class Diff(Record, frozen=True):
    patch: str
    before: Row
    after: Row
    flipped: tuple[Flip, ...]
    hypotheses: dict[int, str] = {}  # of the candidates that lead from one to the other
    verdict: Findings | None = None  # where they are a search's baseline and its best


def log(search: str | None = None) -> History:
    """A search's candidates and verdict. With no name, the project's only search."""
    if search is None:
        names = known_searches()
        if len(names) != 1:
            raise InputError(f"Name a search or its folder. {nearest('', names)}")
        search = names[0]
    found = load_search(search)
    return History(found.name, tuple(found.candidates.values()), found.result, found.conditions)


def history_in(folder: Path) -> History:
    """Of a search's folder, in which it may only just have begun."""
    begun = any(folder.glob(f"candidates/*/{RECORD}"))
    return log(str(folder)) if begun else History(str(folder), (), None)


def show(name: str) -> Shown:
    """A candidate or an evaluation in full."""
    entry = load_entry(name)
    parent = parent_of(entry)
    patch = text_diff(parent.harness, entry.harness) if parent else ""
    memory: tuple[str, ...] = ()
    with suppress(InputError):  # it was not pushed
        memory = (*entry.memory,)
    files = tuple(entry.harness)
    return Shown(entry.name, entry.candidate, entry.measurement, files, memory, patch, entry.caveat)


def diff(first: str, second: str | None = None) -> Diff:
    """What changed in the text, the score and the cost, and which tasks flipped.

    Alone, a search means its baseline against its best, and a candidate its parent against it.
    """
    found = diff_of(*(entries := pair(first, second)))
    return replace(found, flipped=tuple(_described(found.flipped, entries[1])))


def _described(flipped: Iterable[Flip], entry: Entry) -> Iterator[Flip]:
    """A search's scores know a task only by its hash, and its trace has its own id."""
    ids = entry.measurement.ids if entry.measurement else {}
    traces = entry.folder.glob("episodes/*/*.0.jsonl") if entry.folder else ()
    paths = {path.name.split(".")[-3]: path for path in traces}
    for flip in flipped:
        path = paths.get(file_name(ids.get(flip.task, flip.task)))
        start = read_start(path) if path else Start()
        if start.spec and start.brief:
            goal = "" if start.spec.task.split == "test" else start.brief.goal[:GOAL]
            flip = replace(flip, task=start.spec.task.name or flip.task, goal=goal)
        yield flip


def diff_of(before: Entry, after: Entry) -> Diff:
    flipped = flips(before.measurement, after.measurement)
    patch = text_diff(before.harness, after.harness)
    first_row, second_row = _rows(before, [after])
    found = Diff(patch, first_row, second_row, tuple(flipped))
    search, old, new = after.search, before.candidate, after.candidate
    if not (search and old and new and before.search and before.search.name == search.name):
        return found
    shared, steps = (ancestry(search.candidates, each.number) for each in (old, new))
    found = replace(found, hypotheses={c.number: c.hypothesis for c in steps if c not in shared})
    if (result := search.result) and old.number == 0 < new.number == result.best.number:
        return replace(found, verdict=verdict_of(result, search.candidates.values()))
    return found


def flips(before: Measurement | None, after: Measurement | None) -> list[Flip]:
    old, new = (each.by_id if each else {} for each in (before, after))
    names = {id: name for each in (before, after) if each for name, id in each.ids.items()}
    return [Flip(names.get(t, t), was, new[t]) for t, was in old.items() if new.get(t, was) != was]


def compare(names: Sequence[str]) -> list[Row]:
    """Evaluations or candidates side by side, each paired with the first."""
    if len(names) < 2:
        raise InputError("Name two or more evaluations or candidates to compare.")
    first, *rest = map(load_entry, names)
    for entry in rest:
        if not _by_task(first).keys() & _by_task(entry):
            raise InputError(
                f"{first.name} and {entry.name}: {' '.join(differences(first, entry))} Evaluate "
                "both on the same --tasks, --split, --limit and --seed."
            )
    return _rows(first, rest)


def graph(result: SearchResult) -> str:
    """A search's generations, as git draws them."""
    tags = f"--tags={TAGS}/{result.name}"
    return str(git.Repo(result.repository).git.log("--graph", "--oneline", "--decorate", tags))


def trace_of(name: str, task: str) -> Path:
    """The trace of a task's first repeat under a candidate or an evaluation."""
    folder = (entry := load_entry(name)).folder
    if folder is None:
        raise InputError(f"The traces of {name} are not here. Name the search's folder instead.")
    id = file_name(entry.measurement.ids.get(task, task) if entry.measurement else task)
    for stem in (id, f"*.{id}"):
        for path in folder.glob(f"episodes/*/{stem}.0.jsonl"):
            return path
    named = folder.glob(f"episodes/*/{name_in_file(task)}.*.0.jsonl")
    for path in sorted(named, key=lambda path: (path.parent.name == "test", path)):
        if (spec := read_start(path).spec) and spec.task.name == task:
            return path
    raise InputError(f"{name} has no trace of the task {task}. See {folder / 'episodes'}.")


def _by_task(entry: Entry) -> dict[str, float]:
    return entry.measurement.by_id if entry.measurement else {}


def _rows(first: Entry, rest: Sequence[Entry]) -> list[Row]:
    rows = [_row(first, first), *(_row(entry, first) for entry in rest)]
    # If the others agree on the tasks, the first row's cost is on those too.
    paired = {row.against for row in rows[1:] if row.gain}
    episode = paired.pop() if len(paired) == 1 else rows[0].episode
    return [replace(rows[0], gain=None, against=None, episode=episode), *rows[1:]]


def _row(entry: Entry, base: Entry) -> Row:
    if (found := entry.measurement) is None:
        return Row(entry.name, False, None, None, None, entry.caveat)
    shared = [task for task in found.by_id if task in _by_task(base)]
    own, against = (
        (_cost_on(each, shared) for each in (entry, base)) if shared else (found.episode, None)
    )
    gain = paired_gain(_by_task(base), found.by_id)
    sides = {each.name: each.measurement for each in (base, entry) if each.measurement}
    prices = (said[0].lower() + said[1:].rstrip(".") for said in unlike_prices(sides))
    caveat = "; ".join(filter(None, [entry.caveat, *prices]))
    unlike = tuple(differences(base, entry)) if entry is not base else ()
    return Row(entry.name, found.complete, found.score, own, gain, caveat, against, unlike)


def _cost_on(entry: Entry, tasks: Sequence[str]) -> Cost | None:
    """None if it cannot be known: a tag of the first release has only the mean over all tasks."""
    found = entry.measurement
    assert found
    if len(tasks) == len(found.by_task):
        return found.episode
    costs = entry.candidate.costs if entry.candidate else {}
    if not costs and entry.folder:
        costs = task_costs(entry.folder, found, "dev" if entry.candidate else "*")
    return mean_cost([costs[task] for task in tasks]) if costs.keys() >= set(tasks) else None
