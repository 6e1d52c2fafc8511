"""`python:MODULE:FACTORY`: a user's own environment."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from traceback import extract_tb
from typing import Any

import msgspec

from metaharness.environments.overlap import name_rows
from metaharness.errors import InputError, MachineError, nearest
from metaharness.storage import digest
from metaharness.types import Brief, Grade, Observation, Split, Task, Tasks, TaskSet


class _UserEnvironment:
    """Calls the user's methods, plain ones on a thread of their own, and checks what comes back."""

    brief: Brief

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread

    async def start(self, make: Callable[[Any], Any], task: Any) -> None:
        self._user = await self._call("The environment", lambda: make(task))
        brief = await self._call("start()", lambda: self._user.start())
        self.brief = _checked(Brief(brief) if isinstance(brief, str) else brief, Brief, "start()")

    async def step(self, action: str) -> Observation:
        seen = await self._call("step()", lambda: self._user.step(action))
        return _checked(Observation(seen) if isinstance(seen, str) else seen, Observation, "step()")  # type: ignore[no-any-return]

    async def grade(self) -> Grade:
        result = await self._call("score()", lambda: self._user.score())
        grade = result if isinstance(result, Grade) else Grade(result)
        if not (hasattr(grade.score, "__float__") and 0 <= float(grade.score) <= 1):
            raise MachineError(f"score() returned {grade.score!r}, not a number from 0 to 1.")
        return Grade(float(grade.score), str(grade.feedback), grade.label)

    async def close(self) -> None:
        if close := getattr(getattr(self, "_user", None), "close", None):
            await self._call("close()", close)

    async def _call(self, what: str, function: Callable[[], Any]) -> Any:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, function)
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise MachineError(f"{what} raised {_described(error)}") from error


def _checked(value: Any, kind: Any, what: str) -> Any:
    try:
        if isinstance(value, kind):
            return msgspec.json.decode(msgspec.json.encode(value), type=kind)
        problem = f"it returned {value!r}"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise MachineError(f"{what} must return text or a metaharness.{kind.__name__}: {problem}.")


def _described(error: Exception) -> str:
    frame = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"


def load(argument: str) -> TaskSet:
    module_name, _, factory = argument.rpartition(":")
    if not module_name:
        raise InputError(
            "Name your environment as python:MODULE:FACTORY or python:FILE.py:FACTORY."
        )
    folder = Path.cwd()
    if module_name.endswith(".py"):
        folder, module_name = Path(module_name).resolve().parent, Path(module_name).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
        if not hasattr(module, factory):
            functions = (name for name, value in vars(module).items() if inspect.isfunction(value))
            raise InputError(f"{module_name} has no {factory!r}. {nearest(factory, functions)}")
        made = getattr(module, factory)()
        if not isinstance(made, Tasks):
            raise InputError(f"{factory}() must return a metaharness.Tasks, not {made!r}.")
        given: dict[Split, Iterable[Any]] = {
            "train": made.train, "dev": made.dev, "test": made.test, "all": made.unsplit
        }  # fmt: skip
        rows, notes = name_rows(
            {split: [(t, msgspec.json.encode(t)) for t in own] for split, own in given.items()}
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"python:{argument} does not load: {_described(error)}") from error
    if len({split == "all" for split, _ in rows.values()}) != 1:
        raise InputError(f"{factory}() must give tasks either in splits or as `unsplit`.")

    @asynccontextmanager
    async def open(task: Task) -> AsyncIterator[_UserEnvironment]:
        thread = ThreadPoolExecutor(1)
        environment = _UserEnvironment(thread)
        try:
            await environment.start(made.environment, msgspec.json.decode(rows[task.id][1]))
            yield environment
        finally:
            await environment.close()
            thread.shutdown(wait=False)

    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    return TaskSet(
        name=f"python:{module_name}:{factory}",
        tasks=[Task(id, split) for id, (split, _) in rows.items()],
        open=open,
        fingerprint=digest(rows, source),
        max_turns=made.max_turns,
        notes=tuple(notes),
    )
