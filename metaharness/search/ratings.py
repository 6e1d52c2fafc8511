"""Rates candidates and tasks together, so that every episode of a search informs each race.

The model is Rasch's: the log-odds of a success are the candidate's skill plus the task's ease. It
tells a lucky score from a good one, and says which tasks could go either way. It only times
decisions and orders tasks. No reported score comes from it.
"""

from collections.abc import Hashable, Iterable
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

# The priors, in log-odds. A proposal is expected to do a little harm. Its spread is Student's,
# whose heavy tails let a real leap be believed.
DRIFT, SPREAD, DEGREES = -0.2, 0.45, 4
BASELINE_SPREAD, EASE_SPREAD = 2.0, 1.5
TOLERANCE, MOST_STEPS = 0.05, 50

Array = NDArray[np.float64]


class Ratings:
    def __init__(self, tasks: Iterable[Hashable]) -> None:
        self._columns = {task: column for column, task in enumerate(dict.fromkeys(tasks))}
        self._rows = {0: 0}
        self._episodes, self._points = np.zeros((2, 1, len(self._columns)))
        self._skill, self._ease = np.zeros(1), np.zeros(len(self._columns))
        self._edits = np.ones((1, 1))  # times the skills: what each added to its parent's
        self._precision: Array | None = None  # of the skills; None until the next fit

    def enter(self, number: int, parent: int) -> None:
        row = self._rows[number] = len(self._rows)
        blank = np.zeros((1, len(self._columns)))
        self._episodes = np.concatenate([self._episodes, blank])
        self._points = np.concatenate([self._points, blank])
        self._skill = np.append(self._skill, self._skill[self._rows[parent]] + DRIFT)
        edits, self._edits = self._edits, np.eye(row + 1)
        self._edits[:row, :row], self._edits[row, self._rows[parent]] = edits, -1
        self._precision = None

    def add(self, number: int, task: Hashable, score: float) -> None:
        cell = self._rows[number], self._columns[task]
        self._episodes[cell] += 1
        self._points[cell] += score
        self._precision = None

    def chance(self, number: int, rival: int, margin: float = 0) -> float:
        """That a candidate is truly better than `rival`, or is at most `margin` of score below."""
        precision, contrast = self._fitted(), np.zeros(len(self._rows))
        contrast[[self._rows[number], self._rows[rival]]] = 1, -1
        lead = contrast @ self._skill
        if margin:
            lead += margin / _variance(self._odds(rival)).mean()
        variance = contrast @ np.linalg.solve(precision, contrast)
        return NormalDist().cdf(float(lead / variance**0.5))

    def prospects(self, number: int) -> dict[Hashable, tuple[float, float]]:
        """By task: a candidate's expected score, and how much an episode tells of skill (0 to 1).

        A task tells most when it could go either way, and its own ease is well known.
        """
        self._fitted()
        expected, known = self._odds(number), self._ease_precision
        noise = _variance(expected)
        telling = 4 * noise * known / (known + noise)
        pairs = zip(expected.tolist(), telling.tolist(), strict=True)
        return dict(zip(self._columns, pairs, strict=True))

    def _odds(self, number: int) -> Array:
        return _logistic(self._skill[self._rows[number]] + self._ease)

    def _fitted(self) -> Array:
        if self._precision is None:
            for _ in range(MOST_STEPS):
                if self._step() < TOLERANCE:
                    break
        assert self._precision is not None
        return self._precision

    def _step(self) -> float:
        """One damped Newton step on the posterior, with the eases eliminated. Gives its size."""
        expected = _logistic(self._skill[:, None] + self._ease)
        weight = self._episodes * _variance(expected)
        surprise = self._points - self._episodes * expected
        change = self._edits @ self._skill - DRIFT
        pull = (DEGREES + 1) / (DEGREES * SPREAD**2 + change**2)
        change[0], pull[0] = self._skill[0], BASELINE_SPREAD**-2

        known = self._ease_precision = weight.sum(0) + EASE_SPREAD**-2
        ease_step = (surprise.sum(0) - self._ease / EASE_SPREAD**2) / known
        prior = self._edits.T * pull
        self._precision = prior @ self._edits + np.diag(weight.sum(1)) - weight / known @ weight.T
        slope = surprise.sum(1) - prior @ change - weight @ ease_step
        skill_step = np.linalg.solve(self._precision, slope)
        ease_step -= skill_step @ weight / known

        size = float(max(abs(skill_step).max(), abs(ease_step).max()))
        self._skill += skill_step / max(size, 1)
        self._ease += ease_step / max(size, 1)
        return size


def _logistic(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-log_odds)))


def _variance(chance: Array) -> Array:
    return chance * (1 - chance)
