"""A run in a few words: what it ran with, what it found, and what its parts are called."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from metaharness.core.errors import InputError
from metaharness.report import figures
from metaharness.report.findings import ENDED, Json, lead_in
from metaharness.report.grid import folder_of
from metaharness.report.reading import history_in
from metaharness.report.runs import rows_in, state_of
from metaharness.run.cells import GridResult
from metaharness.run.folder import Manifest, read_manifest, run_holding


class Upshot(NamedTuple):
    text: str = ""
    badge: str = ""


def subject_of(manifest: Manifest) -> list[str]:
    """Its command, its tasks and its models."""
    tasks, models = "", ""
    if given := manifest.given:
        tasks, models = (
            given.tasks,
            "" if manifest.command == "rescore" else ", ".join(given.models),
        )
    elif trainee := manifest.trainee:
        tasks, models = trainee.tasks, trainee.model
    elif manifest.command in ("train sft", "train grpo"):  # the first release named no trainee
        tasks = manifest.settings.get("tasks", [""])[0]
        models = name if "/" in (name := manifest.settings["model"]) else ""  # or it is a hash
    kind, _, source = tasks.partition(":")
    tasks = f"{kind} {source.rstrip('/').rpartition('/')[2]}".strip()
    return [each for each in (manifest.command, tasks, models) if each]


def label_of_arm(arm: Path, run: Path) -> str:
    with suppress(InputError):  # a damaged run still shows its episodes
        if (command := read_manifest(run).command) == "grid":
            grid = msgspec.convert(state_of(run).result or None, GridResult | None)
            for cell in grid.cells if grid else ():
                if run / folder_of(cell, grid) == arm:
                    return f"{cell.harness} with {cell.model}"
        if (column := run_holding(arm)) and column[0] != run and (given := column[1].given):
            tasks = f", on {given.tasks}" if command == "transfer" else ""
            return f"{arm.name}{tasks} with {given.models[0]}"
    return arm.relative_to(run).as_posix().replace("s/", " ")


def result_of(folder: Path, command: str, result: Json) -> Upshot:
    if command == "search":
        return _search(folder)
    if result.get("measurement") and result.get("score") is not None:
        return Upshot(
            f"{figures.stored_score(result['measurement']['score'])} on {result['split']}"
        )
    readers = {"gate": _gate, "ablate": _ablation, "transfer": _transfer, "fork": _fork}
    readers |= {"grid": _grid, "train study": _study}
    if result and command in readers:
        return readers[command](result)
    if "train_rows" in result:
        return Upshot(f"{result['train_rows']:,} rows to train on")
    return Upshot(f"{result['steps']:,} steps" if "steps" in result else "")


def _search(folder: Path) -> Upshot:
    history = history_in(folder)
    if (ended := history.result) and ended.gain is not None:
        unsealed = "" if ended.sealed else ", unsealed"
        return Upshot(f"{100 * ended.gain:+.1f} points on test{unsealed}", ended.verdict)
    if ended and (ended.leaked or ended.stop_reason in ENDED):
        return Upshot(history.verdict().headline.rstrip("."))
    return Upshot(lead_in(history.candidates, history.best()))


def _gate(result: Json) -> Upshot:
    gain = result["gain"]
    return Upshot(f"{100 * gain['mean']:+.1f} points" if gain else "", result["outcome"])


def _ablation(result: Json) -> Upshot:
    said = [f"{100 * gain['mean']:+.1f} points"] if (gain := result["gain"]) else []
    if smallest := result["smallest"]:
        said.append(f"kept by {len(smallest['hunks'])} of {len(result['hunks'])} hunks")
    return Upshot(", ".join(said))


def _transfer(result: Json) -> Upshot:
    gains = [f"{100 * mean:+.1f}" for mean in sorted(c["gain"]["mean"] for c in result["cells"])]
    return Upshot(f"{_span(gains)} points, in {_rows(gains)}" if gains else "")


def _fork(result: Json) -> Upshot:
    before, after = ((result[side] or {}).get("score") for side in ("before", "after"))
    return Upshot("" if None in (before, after) else f"A score of {before:.3g} becomes {after:.3g}")


def _grid(result: Json) -> Upshot:
    return _scores([cell["score"] for cell in result["cells"]], result["split"])


def _study(result: Json) -> Upshot:
    rows = ([part["score"] for part in row["parts"].values()] for row in rows_in(result))
    means = [fmean([s["mean"] for s in row], [s["tasks"] for s in row]) for row in rows]
    return _scores(means, result["split"])


def _scores(scores: Sequence[float | None], split: str) -> Upshot:
    known = [f"{score:.1%}" for score in sorted(each for each in scores if each is not None)]
    return Upshot(f"{_span(known)} on {split}, in {_rows(known)}" if known else "")


def _span(ordered: list[str]) -> str:
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))


def _rows(rows: list[Any]) -> str:
    return f"{len(rows)} rows" if len(rows) > 1 else "1 row"
