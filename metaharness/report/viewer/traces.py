"""A folder's episodes, filtered; one trace, one of its turns, and two traces side by side."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from metaharness.core.errors import InputError
from metaharness.report.index import FILTERS, open_index, stamp_of
from metaharness.report.runs import log_opened
from metaharness.report.viewer.flips import neighbours
from metaharness.report.viewer.site import Query, Site
from metaharness.report.viewer.states import States
from metaharness.run.forking import FORKED
from metaharness.traces.events import Consulted
from metaharness.traces.reader import Trace, read_whole_or_part
from metaharness.traces.turns import TraceTurn, parting_turn, said_and_seen, turns_of

PAGE = 100
IN_A_REPORT = 2000  # its script filters them


def listing(site: Site, query: Query) -> str:
    folder = site.find(query.get("at", "."))
    return site.render("episodes", folder=folder, **selection(site, folder, query))


def selection(site: Site, folder: Path, query: Query) -> dict[str, Any]:
    wanted = {name: query[name] for name in FILTERS if name in query}
    size, text = PAGE if site.live else IN_A_REPORT, query.get("text", "").strip()
    skip = min(max(int(query.get("page", 1)) - 1, 0), 10**9) * size
    with open_index(folder) as index:
        index.refresh()
        counts, found = index.counts(), index.episodes(wanted, 0 if text else skip)
        # A page that is left open would otherwise look at test as soon as a search reaches it.
        sealed = "split" not in wanted and {"test"} < {mix["split"] for mix in counts}
        if text:
            found = (row for row in found if not (sealed and row["split"] == "test"))
            found = (row for row in found if _mentions(folder / "episodes" / row["file"], text))
            found = islice(found, skip, None)
        rows = list(islice(found, size + 1))
    choices = {name: Counter[str]() for name in FILTERS}
    splits = defaultdict[str, Counter[str]](Counter)
    for mix in counts:
        splits[mix["split"]].update({mix["outcome"]: mix["count"], "all": mix["count"]})
        for name in FILTERS:
            choices[name][mix[name]] += mix["count"]
    matching = (m["count"] for m in counts if all(m[name] == wanted[name] for name in wanted))
    return {
        "rows": rows[:size],
        "more": len(rows) > size,
        "skip": skip,
        "page": skip // size + 1,
        "total": None if text else sum(matching),
        "choices": choices,
        "splits": splits,
        "learning": sorted(folder.glob("learning/*.jsonl"), key=lambda path: path.stem.zfill(9)),
        "wanted": wanted | {"text": text},
    }


def searchable(*texts: str) -> str:
    """With one letter case and spacing, as the report's script makes what is sought."""
    return "\n".join(" ".join(text.upper().split()) for text in texts)


def words_in(trace: Trace) -> str:
    task = trace.start.spec.task if trace.start.spec else None
    return searchable((task.name or task.id) if task else "", *said_and_seen(trace))


def _mentions(path: Path, text: str) -> bool:
    with suppress(FileNotFoundError):
        return _holds(path, stamp_of(path), searchable(text))
    return False


@lru_cache(maxsize=100_000)
def _holds(path: Path, stamp: str, sought: str) -> bool:
    """A match tells what a trace holds, so one in test is a look."""
    if found := sought in words_in(trace := read_whole_or_part(path)[0]):
        log_opened(path, trace)
    return found


@dataclass
class Opened:
    path: Path
    run: Path
    trace: Trace
    damage: str

    @cached_property
    def turns(self) -> list[TraceTurn]:
        return turns_of(self.trace)

    @property
    def around(self) -> list[Consulted]:
        """The calls with which the environment opened the episode, and those that graded it."""
        return [c.event for c in self.trace.consultations() if c.event.grading or not c.turn]

    @cached_property
    def states(self) -> States:
        return States(self.trace, self.turns, self.path, self.run)


def trace(site: Site, query: Query) -> str:
    return site.render("trace", opened=_open(site, query.get("at", "")))


def turn(site: Site, query: Query) -> str:
    opened, number = _open(site, query.get("at", "")), int(query.get("n", 1))
    if not 1 <= number <= len(opened.turns):
        raise InputError(f"The trace has no turn {number}.")
    return site.render("turn", turn=opened.turns[number - 1], state=opened.states.before(number))


def pair(site: Site, query: Query) -> str:
    sides = [_open(site, query.get(side, "")) for side in "ab"]
    parts_at = parting_turn(*(side.turns for side in sides))
    rows = zip_longest(*(side.turns for side in sides))
    task = spec.task if (spec := sides[0].trace.start.spec) else None
    folders = [side.path.parents[2] for side in sides if side.path.match("episodes/*/*")]
    flip = neighbours(site, folders, {task.id, task.name}) if task and len(folders) == 2 else {}
    return site.render("pair", sides=sides, rows=rows, parts_at=parts_at, flip=flip)


def _open(site: Site, name: str) -> Opened:
    path = site.find(name)
    if not any(map(path.match, ("episodes/*/*.jsonl", "learning/*.jsonl", FORKED))):
        raise InputError(f"{name} is not a trace.")
    return _read(path, site.run_of(path), stamp_of(path))


@lru_cache(maxsize=4)
def _read(path: Path, run: Path, stamp: str) -> Opened:
    opened = Opened(path, run, *read_whole_or_part(path))
    log_opened(path, opened.trace)
    if opened.damage and path.match("episodes/*/*"):  # the index does not look twice by itself
        with open_index(path.parents[2]) as index:
            index.read(f"{path.parent.name}/{path.name}")
    return opened
