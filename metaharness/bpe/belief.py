"""Belief: the current state of the world, as far as the observations have shown it."""

from collections.abc import Sequence
from typing import Any, Protocol

VIEW = 4000  # characters


class Belief(Protocol):
    """It sees only what the agent sees."""

    def observe(self, command: str, observation: str) -> None:
        """Take in one turn. The opening observation comes with an empty command."""

    def track(self, query: str) -> str:
        """Describe one thing, or everything when the query is `world` or empty."""


class Adapter(Belief, Protocol):
    """A domain's Belief, which the agent can also write to, and which outlives a process."""

    guide: str  # tells the agent what `write` takes
    data: dict[str, Any]  # all of its state, as plain JSON. It starts empty

    def write(self, update: str) -> str:
        """Take in what the agent states, and answer it. A `BpeError` refuses it."""


def is_everything(query: str) -> bool:
    return query.strip().casefold() in ("", "world")


def fitted(lines: Sequence[str], room: int = VIEW) -> list[str]:
    """The first lines that fit, and a count of the rest."""
    for shown, line in enumerate(lines):
        if (room := room - len(line) - 1) < 0:
            return [*lines[:shown], f"({len(lines) - shown:,} more. A query finds them.)"]
    return list(lines)


class Journal:
    """Belief for a domain with no adapter: the latest result of each distinct command."""

    SHOWN, KEPT = 20, 500

    def __init__(self) -> None:
        self._latest: dict[str, str] = {}

    def observe(self, command: str, observation: str) -> None:
        self._latest.pop(command, None)
        self._latest[command] = observation
        if len(self._latest) > self.KEPT:
            del self._latest[next(iter(self._latest))]

    def track(self, query: str) -> str:
        words = [] if is_everything(query) else query.casefold().split()
        lines = [f"{command or 'start'}: {text}" for command, text in self._latest.items() if text]
        found = [line for line in lines if all(word in line.casefold() for word in words)]
        return "\n".join(found[-self.SHOWN :]) or "Nothing has been observed about that."
