"""The options that `eval` and `search` share. The command line is generated from this class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from metaharness.errors import InputError

ITERATIONS = 10  # of a search, unless the user sets them

# These may change when a run resumes. The memory and the roles are compared by what they name.
_FREE = {"budget_usd", "budget_tokens", "budget_calls", "concurrency", "retries", "sandbox", "out"}


def _option(default: Any, help: str, least: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least})


@dataclass(frozen=True, kw_only=True)
class Options:
    limit: int | None = _option(None, "A seeded, stratified sample of each split.", 1)
    train_size: int | None = _option(None, "The sample of train, in place of --limit.", 1)
    dev_size: int | None = _option(None, "The sample of dev, in place of --limit.", 1)
    test_size: int | None = _option(None, "The sample of test, in place of --limit.", 1)
    repeats: int = _option(1, "Episodes a task.", 1)
    seed: int = _option(0, "Seeds the samples and the episodes.", 0)
    engine: str = _option("direct", "ALFWorld's engine: direct or reference.")

    max_turns: int | None = _option(None, "Actions. By default, the task set's own.", 1)
    max_calls_per_turn: int = _option(16, "Model calls between two actions.", 1)
    max_seconds: float = _option(300, "Seconds, not counting waits for a model.", 0.01)
    max_episode_tokens: int | None = _option(None, "Input and output tokens.", 1)
    max_episode_usd: float | None = _option(None, "Dollars.", 1e-9)
    max_reply_tokens: int | None = _option(None, "Tokens in one reply of the policy.", 1)
    free_meta: bool = _option(False, "Leave meta-actions out of the turn limit.")

    memory: Path | None = _option(None, "Start from this snapshot, not the harness's own.")
    learn: int = _option(0, "First play this many train tasks, and pay to learn.", 0)
    learn_batch: int = _option(8, "Episodes between two snapshots.", 1)
    learn_lag: bool = _option(False, "Play the next batch while the last is learned from.")
    role: Sequence[str] = _option((), "NAME=MODEL binds a role, such as the consolidator.")

    budget_usd: float | None = _option(None, "The run never spends more dollars.", 0)
    budget_tokens: int | None = _option(None, "The run never uses more tokens.", 0)
    budget_calls: int | None = _option(None, "The run never makes more model calls.", 0)
    concurrency: int = _option(8, "Episodes at once.", 1)
    retries: int = _option(5, "Further attempts at a call that the provider fails.", 0)
    sandbox: str = _option("auto", "auto, bubblewrap, docker, docker:IMAGE, or none (unsafe).")
    out: Path | None = _option(None, "The run's folder. The same folder resumes the run.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "role", tuple(self.role))  # so that a list compares equal
        for option in fields(self):
            value, least = getattr(self, option.name), option.metadata["least"]
            if value is not None and least is not None and not least <= value < math.inf:
                raise InputError(f"{flag(option.name)} must be {least:g} or more, not {value}.")

    def size_of(self, split: str) -> int | None:
        return getattr(self, f"{split}_size", None) or self.limit

    def fixed(self) -> dict[str, Any]:
        """The options that change results, and so cannot change when a run resumes."""
        names = (f.name for f in fields(self) if f.name not in _FREE | {"memory", "role"})
        return {name: getattr(self, name) for name in names}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
