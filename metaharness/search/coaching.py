"""What a search has learned of its own edits, for the next proposer."""

from dataclasses import dataclass
from itertools import takewhile

import msgspec

from metaharness.search.population import Population
from metaharness.search.records import Candidate
from metaharness.types import Files

REGRESSIONS = 2  # in a row, before they are taken apart
STALL = 3  # candidates with no new leader, before untouched parts are named
OPTIONAL_FILES = "tools.toml", "checks.py", "hooks.py"
NO_PARTS = "format", "description", "knobs"  # keys of harness.toml that change no episode


@dataclass(frozen=True)
class Coaching:
    regressions: dict[int, list[str]]  # the latest run of them, each with the parts that it changed
    common: list[str]  # the parts that they all changed
    untouched: list[str]  # by any candidate; only once the search has stalled
    complements: dict[int, list[str]]  # train traces in which another did better than the leader
    focus: str  # for one of several proposals in a round


def coach(population: Population, leader: int, seat: int) -> Coaching:
    raced = [each for each in population.candidates.values() if each.race]
    changes = {each.number: _changed(population, each) for each in raced}
    latest = [*takewhile(lambda each: each.race and each.race.outcome != "won", reversed(raced))]
    losing = takewhile(lambda each: each.race and each.race.worse > each.race.better, latest)
    regressions = {each.number: changes[each.number] for each in losing}
    parts = list(_parts(population, leader))
    touched = [part for own in changes.values() for part in own]
    least_touched = sorted(parts, key=touched.count)
    return Coaching(
        regressions=dict(sorted(regressions.items())) if len(regressions) >= REGRESSIONS else {},
        common=[part for part in parts if all(part in own for own in regressions.values())],
        untouched=[part for part in parts if part not in touched and len(latest) >= STALL],
        complements=_complements(population, leader),
        focus=least_touched[(seat - 1) % len(parts)] if seat else "",
    )


def _parts(population: Population, number: int) -> dict[str, object]:
    """A harness's files, with each table of its settings apart."""
    harness = population.harness(number)
    files: Files = dict.fromkeys(OPTIONAL_FILES, b"") | harness.files
    del files["harness.toml"]
    tables = msgspec.structs.asdict(harness.blueprint.settings)
    settings = {
        f"[{name}] in harness.toml": t for name, t in tables.items() if name not in NO_PARTS
    }
    return {**dict(sorted(files.items(), key=lambda item: not item[1])), **settings}


def _changed(population: Population, candidate: Candidate) -> list[str]:
    old, new = _parts(population, candidate.parent or 0), _parts(population, candidate.number)
    return [part for part in old | new if old.get(part) != new.get(part)]


def _complements(population: Population, leader: int) -> dict[int, list[str]]:
    """GEPA's idea: a loser that is best on some tasks may be worth a merge. The best three."""
    names, line = population.splits.trace_names, population.ancestors(leader)
    scores = {n: each.train.by_task for n, each in population.candidates.items() if each.train}
    better = {
        number: [name for name, t in names.items() if own.get(t.id, 0) > scores[leader][t.id]]
        for number, own in scores.items()
        if number not in line
    }
    most = sorted(filter(better.get, better), key=lambda number: -len(better[number]))[:3]
    return {number: better[number] for number in most}
