"""Stop strings, applied on our side."""

from collections.abc import Iterable


def before_stop(text: str, stops: Iterable[str]) -> str:
    """The text up to the earliest stop string, which is left out."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
