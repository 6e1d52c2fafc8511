"""The built-in proposer: a model with tools over the workspace. It chooses what to read."""

import errno
import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import msgspec
import regex
from msgspec import NODEFAULT, json
from msgspec.structs import replace

from metaharness.core.errors import BadRequest, InputError, Refused, nearest
from metaharness.core.types import (
    LoadedModel,
    Message,
    Reply,
    Request,
    Sampling,
    Tool,
    ToolCall,
    Usage,
)
from metaharness.episode.host import refusal_of
from metaharness.run.results import Estimate
from metaharness.run.setup import PROPOSER
from metaharness.search.prompting import PROMPTS
from metaharness.search.proposers import editing, reading
from metaharness.search.proposers.editing import ACCEPTED
from metaharness.search.workspace import GaveUp, Workspace

MAX_TURNS = 60
MAX_IDLE_TURNS = 3
REPLY_TOKENS = 16_000  # unless the model's table has a `max_tokens`
CONTEXT_CHARS = 400_000  # of tool results; halved whenever the model finds a request too long
LEAST_CONTEXT_CHARS = 2_000
DROPPED = "[This result was dropped to save room. Ask again if you need it.]"
PROPOSAL = (
    "A proposal is taken to be 20 calls, each of 50,000 tokens in, nine tenths of them cached, and "
    "1,500 out."
)

# A tool's docstring and its parameters after `workspace` are sent to the model.
_TOOLS: dict[str, Callable[..., Awaitable[str]]] = {
    "list": reading.list_files,
    "read": reading.read,
    "trace": reading.read_traces,
    "grep": reading.grep,
    "count": reading.count,
    "compare": reading.compare,
    "play": editing.play,
    "start_from": editing.start_from,
    "merge": editing.merge,
    "write": editing.write,
    "edit": editing.edit,
    "delete": editing.delete,
    "smoke_test": editing.smoke_test,
    "fork": editing.fork,
    "run_python": editing.run_python,
    "submit": editing.submit,
}
_SHOW_EPISODES = {"trace", "count", "compare", "play", "smoke_test", "fork", "run_python"}
CUT_OFF = "Its replies were cut off. `max_tokens` in the model's table raises their limit."
NO_TOOL = "Its replies called no tool. A proposer's model must be able to call tools."


def estimate_proposals(model: LoadedModel, count: int) -> Estimate:
    call, calls = Usage(50_000, 1500, cached_tokens=45_000, cache_write_tokens=5000), 20 * count
    usd = model.price.cost(call) * calls if model.price else None
    return Estimate(0, calls, call.tokens * calls, usd, PROPOSAL)


class BuiltIn:
    attempts: float = 1  # it gets each error from `submit`, in the same conversation
    reads_traces = True
    replays = False
    caveat = ""

    def __init__(self, model: LoadedModel, sandboxed: bool) -> None:
        self.confined = sandboxed  # it can run Python
        self.name = f"model {model.identity['model']}"

    async def write(self, workspace: Workspace, problem: str | None) -> None:
        workspace.restart()  # on a resume, the recorded replies make the same edits again
        given = {"turns": MAX_TURNS, "tools": offered(workspace)}
        prompts: Any = PROMPTS.get_template("builtin.md.j2").make_module(given)
        chat = _Conversation(workspace, str(prompts).strip(), workspace.task())
        idle = 0
        for turns_left in reversed(range(MAX_TURNS)):
            reply = await chat.ask()
            if reply.finish == "refusal":  # at the first call, every later proposal would be too
                error = Refused if turns_left == MAX_TURNS - 1 else GaveUp
                raise error(f"The proposer's model declined. {refusal_of(reply)}")
            if reply.finish == "length":  # a call may be cut off in the middle of a file
                chat.messages.append(Message("assistant", "[cut off]"))
                chat.messages.append(Message("user", prompts.cut_off))
            elif not reply.calls:
                chat.messages += [reply.message(), Message("user", prompts.no_call)]
            else:
                chat.messages.append(reply.message())
                for call in reply.calls:
                    result = await use(call, workspace)
                    if result is ACCEPTED:
                        return
                    chat.messages.append(Message("tool", result, call_id=call.id))
                if turns_left == 5:
                    chat.messages.append(Message("user", prompts.hurry))
            idle = idle + 1 if reply.finish == "length" or not reply.calls else 0
            if idle == MAX_IDLE_TURNS:
                raise GaveUp(CUT_OFF if reply.finish == "length" else NO_TOOL)
        raise GaveUp(f"Nothing valid was submitted in {MAX_TURNS} turns.")


class _Conversation:
    def __init__(self, workspace: Workspace, system: str, task: str) -> None:
        run = workspace.population.run
        self.messages = [Message("system", system), Message("user", task)]
        self._workspace, self._room = workspace, CONTEXT_CHARS
        self._limit = run.setup.models[PROPOSER].identity.get("max_tokens", REPLY_TOKENS)
        self._tools = tuple(map(schema, offered(workspace)))
        if first := workspace.first_request:  # of another release, perhaps, and its replies apply
            self.messages[0], self._tools = first.messages[0], first.tools

    async def ask(self) -> Reply:
        while True:
            self._make_room()
            request = Request(tuple(self.messages), self._tools, Sampling(self._limit), PROPOSER)
            try:
                return await self._workspace.ask(request)
            except BadRequest:  # not every provider marks an overflow as one
                self._room = min(self._room, self._size()) // 2
                if self._room < LEAST_CONTEXT_CHARS:
                    raise

    def _size(self) -> int:
        return sum(len(message.content) for message in self.messages if message.role == "tool")

    def _make_room(self) -> None:
        """Drop the oldest results, and many at once, as each change costs the prompt cache."""
        if self._size() <= self._room:
            return
        *older, newest = [i for i, message in enumerate(self.messages) if message.role == "tool"]
        for position in older:
            if self._size() > self._room // 2:
                self.messages[position] = replace(self.messages[position], content=DROPPED)
        if len(content := self.messages[newest].content) > self._room // 2:
            content = f"{content[: self._room // 2]}\n[The rest was cut to save room.]"
            self.messages[newest] = replace(self.messages[newest], content=content)


def offered(workspace: Workspace) -> list[str]:
    population = workspace.population
    hidden = set() if population.strategy.evidence == "traces" else _SHOW_EPISODES
    hidden = hidden if population.run.setup.task_set.replayable else hidden | {"fork"}
    return [name for name in _TOOLS if name not in hidden]


def schema(name: str) -> Tool:
    body = json.schema(_arguments(name))["$defs"][name]
    parameters = {key: body[key] for key in ("type", "properties", "required")}
    return Tool(name, " ".join((_TOOLS[name].__doc__ or "").split()), parameters)


@cache
def _arguments(name: str) -> type[msgspec.Struct]:
    _, *parameters = inspect.signature(_TOOLS[name]).parameters.values()
    fields = [
        (each.name, each.annotation, NODEFAULT if each.default is each.empty else each.default)
        for each in parameters
    ]
    return msgspec.defstruct(name, fields, forbid_unknown_fields=True)


async def use(call: ToolCall, workspace: Workspace) -> str:
    """A tool's result. The proposer's own mistakes come back as text."""
    try:
        if call.name not in (names := offered(workspace)):
            raise InputError(f"There is no tool {call.name!r}. {nearest(call.name, names)}")
        given = json.decode(call.arguments or "{}", type=_arguments(call.name), strict=False)
        return await _TOOLS[call.name](workspace, **msgspec.structs.asdict(given))
    except (InputError, ValueError, regex.error, TimeoutError) as error:
        return f"Error: {error}"
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        return f"Error: {error.strerror}."
