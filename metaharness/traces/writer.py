"""Writes a trace as it happens."""

from itertools import takewhile
from pathlib import Path

import msgspec

from metaharness.storage import Log
from metaharness.traces.events import Asked, Event
from metaharness.types import Message, Request, Tool

WORTH_SHARING = 100  # characters


class TraceWriter:
    """Starts the file anew: an episode that resumes is replayed from its recorded replies."""

    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._log = Log(path)
        self._numbers: dict[bytes, int] = {}
        self._latest: dict[str, tuple[int, str]] = {}  # by role
        self._tools: tuple[Tool, ...] = ()

    def write(self, event: Event) -> None:
        self._log.append(event)

    def request(self, call: int, request: Request) -> None:
        messages = tuple(map(self._stored_once, request.messages))
        tools = None if request.tools == self._tools else request.tools
        self._tools = request.tools
        self.write(Asked(call, request.role, messages, request.sampling, tools))

    def _stored_once(self, message: Message) -> Message | int | tuple[int, int, str]:
        key = msgspec.json.encode(message)
        if key in self._numbers:
            return self._numbers[key]
        number = self._numbers[key] = len(self._numbers)
        if message.role not in ("system", "user") or message != Message(
            message.role, message.content
        ):
            return message
        earlier, before = self._latest.get(message.role, (0, ""))
        self._latest[message.role] = number, message.content
        lines = zip(before.splitlines(True), message.content.splitlines(True), strict=False)
        shared = sum(len(line) for line, _ in takewhile(lambda pair: pair[0] == pair[1], lines))
        return (earlier, shared, message.content[shared:]) if shared >= WORTH_SHARING else message
