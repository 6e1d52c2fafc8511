"""The recorded Qwen3-8B episodes, each with a fresh simulation of its game."""

import json
import lzma
from functools import cache

from metaharness.environments.alfworld.game import parse, read
from metaharness.environments.alfworld.simulation import Simulation


def episodes(data):
    root = data("ALFWORLD_DATA") / "json_2.1.1"

    @cache
    def game(name):
        return parse(read(root / name / "game.tw-pddl"), name)

    with lzma.open(data("ALFWORLD_EPISODES"), "rt", encoding="utf-8") as lines:
        for episode in map(json.loads, lines):
            yield Simulation(game(episode["game"])), episode
