"""Takes an address to its page. The list of runs, and the page of each, are made here."""

import math
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from metaharness.core.errors import InputError
from metaharness.report.findings import findings_of, grid_findings
from metaharness.report.grid import folder_of
from metaharness.report.runs import rows_in, runs_under, state_of
from metaharness.report.viewer import searches, traces, training
from metaharness.report.viewer.briefs import result_of, subject_of
from metaharness.report.viewer.site import HOME, Query, Site
from metaharness.run.cells import GridResult
from metaharness.run.folder import read_manifest
from metaharness.run.layout import RESULT, arms_in, inner_runs


def page(site: Site, address: str) -> str:
    """What cannot be read is shown as such."""
    views = {HOME: home, "run": run, "episodes": traces.listing, "diff": searches.diff}
    views |= {"trace": traces.trace, "turn": traces.turn, "pair": traces.pair}
    view, _, query = (address or HOME).partition("?")
    try:
        if view not in views:
            raise InputError("There is no such page.")
        return views[view](site, dict(parse_qsl(query)))
    except (InputError, OSError, ValueError, LookupError) as error:
        return site.render("problem", problem=error)


def home(site: Site, query: Query) -> str:
    folders = list(runs_under(site.root))
    if folders == [site.root]:
        return run(site, {"at": "."})
    rows = sorted(map(_row, folders), key=_order)
    return site.render("home", runs=rows)


def run(site: Site, query: Query) -> str:
    folder = site.whole(site.find(query.get("at", ".")))
    try:
        return _run(site, folder)
    except InputError as error:
        return site.render("problem", problem=error, folders=arms_in(folder))


def _run(site: Site, folder: Path) -> str:
    manifest, standing = read_manifest(folder), state_of(folder)
    about: dict[str, Any] = {
        "folder": folder,
        "subject": subject_of(manifest),
        "standing": standing,
    }
    about |= {"result": standing.result, "inner": list(map(_row, inner_runs(folder)))}
    if manifest.command == "search":
        return site.render("search", **about, **searches.search(site, folder))
    if manifest.command in ("train sft", "train grpo", "train study"):
        runs = [folder] if manifest.command != "train study" else sorted(folder.glob("rows/*/"))
        rows = rows_in(standing.result)
        titles = {row["name"]: row["title"] for row in rows}
        charts = training.charts({titles.get(each.name, each.name): each for each in runs})
        return site.render("training", **about, charts=charts, rows=rows, parts=arms_in(folder))
    if manifest.command == "grid" and standing.result and standing.state != "running":
        grid = msgspec.convert(standing.result, GridResult)
        cells = [(cell, folder / folder_of(cell, grid)) for cell in grid.cells]
        return site.render("grid", **about, found=grid_findings(grid), cells=cells)
    if (parts := arms_in(folder)) == [folder]:
        return site.render("evaluation", **about, **traces.selection(site, folder, {}))
    results = {part: state_of(part).result for part in sorted(parts, key=_before_first)}
    found = findings_of(manifest.command, standing.result)
    return site.render("trial", **about, parts=results, found=found)


def _before_first(part: Path) -> tuple[Path, bool]:
    return part.parent, part.name == "after"


def _order(row: dict[str, Any]) -> float:
    """The latest first. Those that are running would change places at every call."""
    return -math.inf if row.get("state") == "running" else -float(row["changed"])


def _row(folder: Path) -> dict[str, Any]:
    try:
        manifest, standing = read_manifest(folder), state_of(folder)
        found = result_of(folder, manifest.command, standing.result)
        return {"folder": folder, "subject": subject_of(manifest), "found": found, **vars(standing)}
    except (InputError, OSError) as error:
        return {"folder": folder, "problem": error, "changed": 0}
    except (LookupError, TypeError, ValueError):
        return {"folder": folder, "problem": f"Its {RESULT} is damaged.", "changed": 0}
