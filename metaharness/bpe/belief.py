"""Belief: the current state of the world, as far as the observations have shown it."""

from typing import Protocol


class Belief(Protocol):
    """An environment adapter. It sees only what the agent sees."""

    def observe(self, command: str, observation: str) -> None:
        """Take in one turn. The opening observation comes with an empty command."""

    def track(self, query: str) -> str:
        """Describe an object or a place, or everything when the query is `world` or empty."""


class Journal:
    """Belief for a domain with no adapter: the latest result of each distinct command."""

    SHOWN = 20

    def __init__(self) -> None:
        self._latest: dict[str, str] = {}

    def observe(self, command: str, observation: str) -> None:
        self._latest.pop(command, None)
        self._latest[command] = observation

    def track(self, query: str) -> str:
        words = [] if query.casefold() == "world" else query.casefold().split()
        lines = [f"{command or 'start'}: {text}" for command, text in self._latest.items() if text]
        found = [line for line in lines if all(word in line.casefold() for word in words)]
        return "\n".join(found[-self.SHOWN :]) or "Nothing has been observed about that."
