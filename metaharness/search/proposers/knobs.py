"""Tunes the settings that a harness declares under `[knobs]`, one at a time, with no model."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import tomlkit

from metaharness.errors import BrokenHarness, InputError
from metaharness.harness.sources import Harness
from metaharness.harness.trees import write_folder
from metaharness.search.proposers.protocol import Exhausted
from metaharness.search.workspace import HYPOTHESIS, Workspace


class Knobs:
    name = "knobs"
    attempts: float = 1
    reads_traces = False
    caveat = "The proposer is `knobs`: it tries the harness's declared settings, with no model."

    def __init__(self, baseline: Harness) -> None:
        if not baseline.blueprint.settings.knobs:
            raise InputError(
                "The harness declares no knobs. Add a [knobs] table to its harness.toml, such as "
                '"context.history" = [5, 20], or choose another --proposer.'
            )

    async def write(self, workspace: Workspace, problem: str | None) -> None:
        population = workspace.population
        earlier = population.candidates.values()
        tried = [
            population.harness(each.number).blueprint.settings for each in earlier if each.commit
        ]
        turned_down = {(each.parent, each.title) for each in earlier if each.problem}
        turns = Counter(each.title.split()[1] for each in earlier if each.number)
        parent = population.leader.number
        # The knob that has been turned least goes first, so that a short search meets them all.
        for knob, value, harness in sorted(
            _neighbours(population.harness(parent)), key=lambda n: turns[n[0]]
        ):
            title = f"Set {knob} to {tomlkit.item(value).as_string()}"
            if harness.blueprint.settings not in tried and (parent, title) not in turned_down:
                workspace.parent = parent
                write_folder(workspace.candidate, harness.files)
                workspace.write(HYPOTHESIS, f"{title}\n")
                return
        raise Exhausted("Every setting one step from the leader has been tried.")


def _neighbours(harness: Harness) -> Iterator[tuple[str, Any, Harness]]:
    for knob, values in harness.blueprint.settings.knobs.items():
        table, _, key = knob.partition(".")
        for value in values:
            document = tomlkit.parse(harness.blueprint.files["harness.toml"])
            document.setdefault(table, tomlkit.table())[key] = value
            changed = Harness(harness.files | {"harness.toml": tomlkit.dumps(document).encode()})
            try:
                changed.blueprint  # noqa: B018
            except BrokenHarness:  # it needs a file that the harness lacks
                continue
            yield knob, value, changed
