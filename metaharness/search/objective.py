"""Chooses among harnesses that have played the same tasks: by score, or by score and cost."""

from collections.abc import Collection
from typing import NamedTuple

EPSILON = 1e-9  # equal scores can differ by this much once they are summed


class Standing(NamedTuple):
    number: int
    score: float
    usd: float  # an episode's; 0 where no price is known
    tokens: float

    @property
    def cost(self) -> tuple[float, float]:
        return round(self.usd, 12), round(self.tokens, 6)


def ranking(standings: Collection[Standing]) -> list[Standing]:
    """By score, then the cheaper, then the earlier."""
    return sorted(standings, key=lambda each: (-round(each.score, 9), each.cost, each.number))


def choose(standings: Collection[Standing], margin: float | None) -> Standing:
    """The highest score; or, given a margin, the cheapest that is within it of the highest."""
    ranked = ranking(standings)
    least = ranked[0].score - (margin or 0) - EPSILON
    return min((each for each in ranked if each.score >= least), key=lambda each: each.cost)


def saving_of(own: Standing, rival: Standing) -> float:
    """The share of the rival's dollars that it saves, or of its tokens where dollars are equal."""
    unlike = (1 - a / b if b else 0 for a, b in zip(own.cost, rival.cost, strict=True) if a != b)
    return round(next(unlike, 0), 6)


def frontier(standings: Collection[Standing]) -> list[Standing]:
    """Those that no other matches in score, dollars and tokens all at once. The best is first."""
    kept: list[Standing] = []
    for each in ranking(standings):
        usd, tokens = each.cost
        if not any(other.cost[0] <= usd and other.cost[1] <= tokens for other in kept):
            kept.append(each)
    return kept
