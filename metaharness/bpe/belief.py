"""Belief: the current state of the world, as far as the observations have shown it."""

from typing import Protocol


class Belief(Protocol):
    """An environment adapter. It sees only what the agent sees."""

    def observe(self, command: str, observation: str) -> None:
        """Take in one turn. The opening observation comes with an empty command."""

    def track(self, query: str) -> str:
        """Describe an object or a place, or everything when the query is `world` or empty."""
