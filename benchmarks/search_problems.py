"""Simulated search problems. No model is called: a harness is a few numbers, an episode a draw.

A task has a kind and an ease. A harness has a skill for each kind, and wins with the log-odds of
skill plus ease. The baseline wins half.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

KINDS = 8
EASE_SPREAD = 1.5
LEAP = 1.188  # the skill that wins 70%

Skills = tuple[float, ...]
BASELINE: Skills = (0.0,) * KINDS


def drift(parent: Skills, chance: random.Random) -> Skills:
    step = chance.gauss(-0.15, 0.3)
    return tuple(skill + step for skill in parent)


def no_gain(parent: Skills, chance: random.Random) -> Skills:
    return parent


def leap(parent: Skills, chance: random.Random) -> Skills:
    return (LEAP,) * KINDS if chance.random() < 0.2 else parent


def one_kind(parent: Skills, chance: random.Random) -> Skills:
    changed, step = chance.randrange(KINDS), chance.gauss(-0.5, 2)
    return tuple(skill + step * (kind == changed) for kind, skill in enumerate(parent))


@dataclass(frozen=True)
class Problem:
    edit: Callable[[Skills, random.Random], Skills]
    dev: int
    test: int
    budget: int  # episodes before test, where tools are compared
    repeats: int = 1  # on test
    greedy: bool = False  # a task's luck is the same in every episode, under every harness


PROBLEMS = {
    "drift": Problem(drift, dev=200, test=200, budget=2067),
    "no gain": Problem(no_gain, dev=50, test=50, budget=400, repeats=3),
    "leap": Problem(leap, dev=50, test=50, budget=400),
    "one kind": Problem(one_kind, dev=100, test=100, budget=1033, greedy=True),
}

_EASES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(31)


def true_score(skills: Skills) -> float:
    """Over all the tasks that could be drawn."""
    wins = 1 / (1 + np.exp(-np.array(skills)[:, None] - EASE_SPREAD * _EASES))
    return fmean(wins @ _WEIGHTS / _WEIGHTS.sum())


class World:
    """One search's tasks and proposals. Two worlds of one seed have the same of both."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed
        self.episodes = self.proposals = 0
        tasks, self._edits, self._luck = (random.Random(f"{seed} {n}") for n in range(3))
        sizes = {"train": 50, "dev": problem.dev, "test": problem.test}
        self.splits = {split: [f"{split}{n}" for n in range(size)] for split, size in sizes.items()}
        self._tasks = {
            task: (tasks.randrange(KINDS), tasks.gauss(0, EASE_SPREAD), tasks.random())
            for split in self.splits.values()
            for task in split
        }

    def propose(self, parent: Skills) -> Skills:
        self.proposals += 1
        return self.problem.edit(parent, self._edits)

    def play(self, skills: Skills, task: str) -> float:
        self.episodes += 1
        kind, ease, own_luck = self._tasks[task]
        luck = own_luck if self.problem.greedy else self._luck.random()
        return float(luck < 1 / (1 + math.exp(-skills[kind] - ease)))
