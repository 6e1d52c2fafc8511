"""A search, and any two of its generations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metaharness.report import reading
from metaharness.report.findings import effort_of
from metaharness.report.runs import state_of
from metaharness.report.viewer.flips import entry_in, flips_between, with_traces
from metaharness.report.viewer.site import Query, Site
from metaharness.run.layout import candidate_folder
from metaharness.search.objective import frontier
from metaharness.search.records import Candidate, standings

MOST_FLIPS = 300
EVERY_PAIR = 15  # candidates, up to which a report holds the diff of any two


def search(site: Site, folder: Path) -> dict[str, Any]:
    history = reading.history_in(folder)
    candidates, result = history.candidates, history.result
    ranked = [each for each in candidates if each.status == "ranked"]
    valid = [each for each in candidates if each.commit]
    places = {each.number: candidate_folder(folder, each.number) for each in candidates}
    if not site.live:
        for a in valid if len(valid) <= EVERY_PAIR else valid[:1]:
            for b in valid:
                site.link("diff", a=places[a.number], b=places[b.number])

    def point(each: Candidate, x: float) -> dict[str, Any]:
        assert each.dev and each.dev.score
        score = each.dev.score
        link = site.link("diff", a=places[each.parent or 0], b=places[each.number])
        whisker = {"low": score.low, "high": score.high}
        return {"x": x, "y": score.mean, **whisker, "label": each.number, "href": link}

    unit = "usd" if any(each.spent and each.spent.usd for each in ranked) else "tokens"
    spent = {c.number: point(c, getattr(c.spent, unit, 0)) for c in ranked}
    leaders = [c.number for c in ranked if not c.race or c.race.outcome == "won"]
    costs = {c.number: point(c, getattr(s, unit)) for c in ranked for s in standings([c])}
    best = [each.number for each in frontier(standings(ranked))]
    word = "dollars" if unit == "usd" else "tokens"
    charts = [
        _chart(
            "Best dev score against spend", f"{word} spent on searching", "leader", spent, leaders
        ),
        _chart(
            "The frontier of dev score against cost", f"{word} an episode", "frontier", costs, best
        ),
    ]
    if leaders and (last := max(each["x"] for each in spent.values())) > spent[leaders[-1]]["x"]:
        charts[0]["series"][0]["points"].append({"x": last, "y": spent[leaders[-1]]["y"]})
    return {
        "candidates": candidates,
        "valid": valid,
        "places": places,
        "best": history.best(),
        "found": history.verdict(),
        "facts": [*history.about(), *(effort_of(result) if result else ())],
        "charts": charts if ranked else [],
        "tree": _tree(candidates),
    }


def _chart(
    title: str, x: str, name: str, points: dict[int, Any], joined: Sequence[int]
) -> dict[str, Any]:
    own = sorted((points[number] for number in joined), key=lambda point: point["x"])
    others = [point for number, point in points.items() if number not in joined]
    series = [
        {"label": name, "kind": "steps", "points": own},
        {"label": "others", "kind": "dots", "points": others},
    ]
    return {"title": title, "x": x, "percent": True, "series": [s for s in series if s["points"]]}


def _tree(candidates: Sequence[Candidate]) -> dict[int, tuple[int, int]]:
    """Each one's generation and row. A parent shares its row with its deepest child."""
    depths = dict[int, int]()
    for each in candidates:
        depths[each.number] = 1 + max((depths.get(n, 0) for n in each.parents), default=-1)
    reach = dict(depths)
    for each in reversed(candidates):
        if each.parent in reach:
            reach[each.parent] = max(reach[each.parent], reach[each.number])
    rows, taken = dict[int, int](), set[tuple[int, int]]()
    for each in sorted(candidates, key=lambda each: (depths[each.number], -reach[each.number])):
        row = rows.get(each.parent or 0, 0)
        while (depths[each.number], row) in taken:
            row += 1
        rows[each.number] = row
        taken.add((depths[each.number], row))
    return {number: (depths[number], rows[number]) for number in depths}


def diff(site: Site, query: Query) -> str:
    folders = [site.find(query.get(side, "")) for side in "ab"]
    entries = [entry_in(site, folder) for folder in folders]
    flips = flips_between(*entries)
    shown = list(with_traces(folders, flips[:MOST_FLIPS]))
    two_runs = site.whole(folders[0]) != site.whole(folders[1])
    titles = [site.label(folder, with_run=two_runs) for folder in folders]
    splits = [
        "dev" if entry.candidate else state_of(folder).result["split"]
        for entry, folder in zip(entries, folders, strict=True)
    ]
    sides = {"entries": entries, "folders": folders, "titles": titles, "splits": splits}
    return site.render("diff", found=reading.diff_of(*entries), flips=flips, shown=shown, **sides)
