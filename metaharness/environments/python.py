"""`python:MODULE:FACTORY`: a user's own environment."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from metaharness.environments.overlap import name_rows
from metaharness.environments.thread import Thread
from metaharness.errors import InputError, MachineError
from metaharness.importing import described, import_function
from metaharness.storage import digest
from metaharness.types import Brief, Grade, Observation, Split, Task, Tasks, TaskSet

PATIENCE = 600  # seconds for any method but `step`, which is on the episode's clock


class _UserEnvironment:
    """Calls the user's methods, plain ones on a thread of their own, and checks what comes back."""

    brief: Brief

    def __init__(self) -> None:
        self._thread = Thread()
        self._busy = False  # in a call that ran out of time

    async def start(self, make: Callable[[Any], Any], task: Any) -> None:
        self._user = await self._call("The environment", lambda: make(task))
        brief = await self._call("start()", lambda: self._user.start())
        self.brief = _checked(Brief(brief) if isinstance(brief, str) else brief, Brief, "start()")

    async def step(self, action: str) -> Observation:
        seen = await self._call("step()", lambda: self._user.step(action), limit=None)
        return _checked(Observation(seen) if isinstance(seen, str) else seen, Observation, "step()")  # type: ignore[no-any-return]

    async def grade(self) -> Grade:
        result = await self._call("score()", lambda: self._user.score())
        grade = result if isinstance(result, Grade) else Grade(result)
        try:
            score = math.nan if isinstance(grade.score, str) else float(grade.score)
        except (TypeError, ValueError):
            score = math.nan
        if not 0 <= score <= 1:
            raise MachineError(f"score() returned {grade.score!r}, not a number from 0 to 1.")
        return Grade(score, str(grade.feedback), None if grade.label is None else str(grade.label))

    async def close(self) -> None:
        try:
            if not self._busy and (close := getattr(getattr(self, "_user", None), "close", None)):
                await self._call("close()", close)
        finally:
            self._thread.close()

    async def _call(
        self, what: str, function: Callable[[], Any], limit: float | None = PATIENCE
    ) -> Any:
        self._busy = True
        try:
            async with asyncio.timeout(limit) as clock:
                result = await asyncio.wrap_future(self._thread.submit(function))
                result = await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            if clock.expired():
                raise MachineError(f"{what} took more than {limit} seconds.") from None
            self._busy = False
            raise MachineError(f"{what} raised {described(error)}") from error
        self._busy = False
        return result


def _checked(value: Any, kind: Any, what: str) -> Any:
    try:
        if isinstance(value, kind):
            return msgspec.json.decode(msgspec.json.encode(value), type=kind)
        problem = f"it returned {value!r}"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise MachineError(f"{what} must return text or a metaharness.{kind.__name__}: {problem}.")


def load(argument: str) -> TaskSet:
    module_name, _, factory = argument.rpartition(":")
    if not module_name:
        raise InputError(
            "Name your environment as python:MODULE:FACTORY or python:FILE.py:FACTORY."
        )
    try:
        imported = import_function(module_name, factory)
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

    @asynccontextmanager
    async def open(task: Task) -> AsyncIterator[_UserEnvironment]:
        environment = _UserEnvironment()
        try:
            await environment.start(made.environment, msgspec.json.decode(rows[task.id][1]))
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
