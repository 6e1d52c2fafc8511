"""What an engine asks of whatever holds the weights: token ids in, token ids out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, Protocol


@dataclass(eq=False)
class Generation:
    """One reply in the making."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0
    stopped: Callable[[list[int]], bool] = lambda tokens: False
    tokens: list[int] = field(default_factory=list)  # with the end token, if one was sampled
    logprobs: list[float] = field(default_factory=list)  # one a token, or none
    finish: Literal["stop", "length"] | None = None

    def __post_init__(self) -> None:
        self.random = Random(self.seed)

    def append(self, token: int, end_tokens: Collection[int]) -> None:
        self.tokens.append(token)
        if token in end_tokens or self.stopped(self.tokens):
            self.finish = "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish = "length"


class Sampler(Protocol):
    """A batch that generations join and leave. One whose `finish` is set from outside leaves."""

    def has_room(self) -> bool: ...

    def add(self, generation: Generation) -> None:
        """A `ModelError` turns down this generation alone."""

    def step(self) -> None:
        """Advance the generations, and set `finish` on those that have ended."""
