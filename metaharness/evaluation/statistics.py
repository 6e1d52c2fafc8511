"""95% intervals. The unit is the task: its repeats are averaged first."""

from collections.abc import Mapping, Sequence
from math import sqrt
from statistics import NormalDist, fmean, stdev
from typing import Literal

from metaharness.types import Record

Verdict = Literal["improved", "inconclusive", "worse"]


class Gain(Record, frozen=True):
    mean: float
    low: float
    high: float
    tasks: int

    @property
    def verdict(self) -> Verdict:
        return "improved" if self.low > 0 else "worse" if self.high < 0 else "inconclusive"


def score_interval(mean: float, tasks: int) -> tuple[float, float]:
    """Wilson's interval. Scores between 0 and 1 vary less than wins do, so it is safe for them."""
    k = NormalDist().inv_cdf(0.975) ** 2 / tasks
    centre = (mean + k / 2) / (1 + k)
    half = sqrt(k * mean * (1 - mean) + k * k / 4) / (1 + k)
    return max(min(centre - half, mean), 0), min(max(centre + half, mean), 1)


def paired_gain(before: Mapping[str, float], after: Mapping[str, float]) -> Gain | None:
    """The gain on the tasks that both have, or None if there is none."""
    differences = [after[task] - before[task] for task in before if task in after]
    if not differences:
        return None
    return Gain(fmean(differences), *_interval(differences), len(differences))


def _interval(differences: Sequence[float]) -> tuple[float, float]:
    """A paired t interval, after adding one full win and one full loss, as Bonett and Price do.

    Without them, a few tasks with equal differences would give an interval of no width.
    """
    from scipy.special import stdtrit

    padded = [*differences, 1, -1]
    half = float(stdtrit(len(padded) - 1, 0.975)) * stdev(padded) / sqrt(len(padded))
    return max(fmean(padded) - half, -1), min(fmean(padded) + half, 1)
