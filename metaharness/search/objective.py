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


def frontier(standings: Collection[Standing]) -> list[Standing]:
    """Those that no other matches in score, dollars and tokens all at once. The best is first."""
    kept: list[Standing] = []
    for each in ranking(standings):
        usd, tokens = each.cost
        if not any(other.cost[0] <= usd and other.cost[1] <= tokens for other in kept):
            kept.append(each)
    return kept
