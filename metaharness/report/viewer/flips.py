"""The tasks that flipped between two results, each with the pair of traces that shows it."""

from collections.abc import Container, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from metaharness.core.errors import InputError
from metaharness.report import reading
from metaharness.report.index import EpisodeRow, open_index
from metaharness.report.viewer.site import Site
from metaharness.search.history import Entry, load_entry

FlipRow = dict[str, Any]


def entry_in(site: Site, folder: Path) -> Entry:
    if (folder / "harness").is_symlink():
        raise InputError(f"The harness of {site.name(folder)} is a link.")
    if folder.parent.name == "candidates":
        return load_entry(f"{folder.parents[1]}/{folder.name}")
    if not (folder / "harness").is_dir():
        raise InputError(f"{folder.name} is no candidate or evaluation.")
    return load_entry(str(folder))


def flips_between(before: Entry, after: Entry) -> list[FlipRow]:
    """The worst first, and those of test last."""
    measured = {"": (before.measurement, after.measurement)}
    if (old := before.candidate) and (new := after.candidate):
        measured = {s: (getattr(old, s), getattr(new, s)) for s in ("dev", "train", "test")}
    flips = [
        {"split": split, **msgspec.structs.asdict(flip)}
        for split, sides in measured.items()
        for flip in reading.flips(*sides)
    ]
    return sorted(flips, key=lambda flip: (flip["split"] == "test", flip["after"] - flip["before"]))


def with_traces(folders: Sequence[Path], flips: Sequence[FlipRow]) -> Iterator[FlipRow]:
    episodes = [_episodes_of(folder, flips) for folder in folders]
    for flip, before, after in zip(flips, *episodes, strict=True):
        yield flip | _traces(folders, before, after)


def neighbours(site: Site, folders: Sequence[Path], names: Container[str]) -> dict[str, Any]:
    """Where the task that goes by one of `names` stands among the flips, if it is one."""
    try:
        flips = flips_between(*(entry_in(site, folder) for folder in folders))
    except InputError:  # any two traces can be set side by side
        return {}
    if (place := next((n for n, f in enumerate(flips) if f["task"] in names), None)) is None:
        return {}
    beside = {"previous": flips[:place][-1:], "next": flips[place + 1 :][:1]}
    found = {side: flip for side, own in beside.items() for flip in with_traces(folders, own)}
    return found | {"number": place + 1, "count": len(flips), "folders": folders}


def _episodes_of(folder: Path, flips: Sequence[FlipRow]) -> list[list[EpisodeRow]]:
    with open_index(folder) as index:
        index.refresh()
        tasks = (flip["task"] for flip in flips)
        return [[*index.episodes({"task": t})] or [*index.episodes({"name": t})] for t in tasks]


def _traces(folders: Sequence[Path], before: list[EpisodeRow], after: list[EpisodeRow]) -> FlipRow:
    """Of a task's repeats, the first on which the two differ."""
    if not (pairs := list(product(before, after))):
        return {}
    a, b = min(
        pairs, key=lambda p: (p[0]["score"] == p[1]["score"], p[0]["repeat"] != p[1]["repeat"])
    )
    files = {"a": folders[0] / "episodes" / a["file"], "b": folders[1] / "episodes" / b["file"]}
    return files | {name: a[name] for name in ("split", "name", "type", "goal")}
