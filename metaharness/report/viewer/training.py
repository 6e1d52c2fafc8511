"""The charts of training runs."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from metaharness.core.storage import Log
from metaharness.run.layout import METRICS

TITLES = {
    "success": "Success of the training rollouts",
    "reward": "Total reward of an episode",
    "meta_actions": "Meta-actions an episode",
    "lessons": "Lessons in the bank",
    "turns": "Turns an episode",
}
TERMS = {"reward/": "Reward terms", "meta_actions/": "Each meta-action"}
LOSSES = {"loss": "", "eval_loss": ", validation"}
Metrics = list[dict[str, float | None]]


def charts(runs: Mapping[str, Path]) -> list[dict[str, Any]]:
    """A line for each run; and for each of GRPO, a line for each term of its reward."""
    every = {
        title: list(Log(run / METRICS).read(dict[str, float | None])) for title, run in runs.items()
    }
    rl = {title: own for title, own in every.items() if any("success" in entry for entry in own)}
    found = []
    for name, heading in TITLES.items():
        lines = [_line(title, own, name) for title, own in rl.items()]
        found.append(_chart(heading, "update", lines, percent=name == "success"))
    for (title, own), (prefix, heading) in product(rl.items(), TERMS.items()):
        names = dict.fromkeys(
            n for entry in own for n in entry if n.startswith(prefix) and entry[n]
        )
        lines = [_line(name.removeprefix(prefix), own, name) for name in names]
        found.append(_chart(f"{heading}: {title}" if len(every) > 1 else heading, "update", lines))
    sft = product([title for title in every if title not in rl], LOSSES.items())
    lines = [_line(title + end, every[title], name) for title, (name, end) in sft]
    return [chart for chart in [*found, _chart("SFT loss", "step", lines)] if chart["series"]]


def _line(label: str, metrics: Metrics, name: str) -> dict[str, Any]:
    points = [{"x": entry["step"], "y": entry[name]} for entry in metrics if name in entry]
    return {"label": label, "kind": "line", "points": points}


def _chart(
    title: str, x: str, lines: list[dict[str, Any]], percent: bool = False
) -> dict[str, Any]:
    series = [line for line in lines if line["points"]]
    return {"title": title, "x": x, "whole": True, "percent": percent, "series": series}
