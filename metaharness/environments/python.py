"""`python:MODULE:FACTORY`: a user's own environment."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from metaharness.environments import user_code
from metaharness.environments.overlap import name_rows
from metaharness.errors import InputError, MachineError
from metaharness.importing import described
from metaharness.storage import digest
from metaharness.types import Brief, Grade, Observation, Split, Task, Tasks, TaskSet


class _UserEnvironment:
    brief: Brief

    def __init__(self) -> None:
        self._calls = user_code.Calls()
        self._call = self._calls.run

    async def start(self, make: Callable[[Any], Any], task: Any) -> None:
        self._user = await self._call("The environment", lambda: make(task))
        brief = await self._call("start()", lambda: self._user.start())
        self.brief = _checked(Brief(brief) if isinstance(brief, str) else brief, Brief, "start()")

    async def step(self, action: str) -> Observation:
        """It is on the episode's clock."""
        seen = await self._call("step()", lambda: self._user.step(action), timed=False)
        return _checked(Observation(seen) if isinstance(seen, str) else seen, Observation, "step()")  # type: ignore[no-any-return]

    async def grade(self) -> Grade:
        return user_code.as_grade(
            await self._call("score()", lambda: self._user.score()), "score()"
        )

    async def close(self) -> None:
        with self._calls:
            close = getattr(getattr(self, "_user", None), "close", None)
            if close and not self._calls.busy:
                await self._call("close()", close)


def _checked(value: Any, kind: Any, what: str) -> Any:
    try:
        if isinstance(value, kind):
            return msgspec.json.decode(msgspec.json.encode(value), type=kind)
        problem = f"it returned {value!r}"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise MachineError(f"{what} must return text or a metaharness.{kind.__name__}: {problem}.")


def load(argument: str) -> TaskSet:
    imported = user_code.load(argument, "python:MODULE:FACTORY")
    factory = imported.name.rpartition(":")[2]
    try:
        made = imported.function()
        if not isinstance(made, Tasks):
            raise InputError(f"{factory}() must return a metaharness.Tasks, not {made!r}.")
        if not isinstance(made.max_turns, int) or made.max_turns < 1:
            raise InputError(f"{factory}(): max_turns must be 1 or more, not {made.max_turns!r}.")
        given: dict[Split, Iterable[Any]] = {
            "train": made.train, "dev": made.dev, "test": made.test, "all": made.unsplit
        }  # fmt: skip
        rows, notes = name_rows(
            {split: [(t, msgspec.json.encode(t)) for t in own] for split, own in given.items()}
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"python:{argument} does not load: {described(error)}") from error
    if len({split == "all" for split, _ in rows.values()}) != 1:
        raise InputError(f"{factory}() must give tasks either in splits or as `unsplit`.")

    make = made.environment  # `open` is sent to a cluster's nodes, and `made` need not be

    @asynccontextmanager
    async def open(task: Task) -> AsyncIterator[_UserEnvironment]:
        environment = _UserEnvironment()
        try:
            await environment.start(make, msgspec.json.decode(rows[task.id][1]))
            yield environment
        finally:
            await environment.close()

    return TaskSet(
        name=f"python:{imported.name}",
        tasks=[Task(id, split) for id, (split, _) in rows.items()],
        open=open,
        fingerprint=digest(rows, imported.source),
        max_turns=made.max_turns,
        notes=tuple(notes),
        replayable=made.replayable,
    )
