"""Writes a trace as it happens."""

from pathlib import Path

import msgspec

from metaharness.storage import Log
from metaharness.traces.events import Asked, Event
from metaharness.types import Message, Request, Tool


class TraceWriter:
    """Starts the file anew: an episode that resumes is replayed from its recorded replies."""

    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._log = Log(path)
        self._numbers: dict[bytes, int] = {}
        self._tools: tuple[Tool, ...] = ()

    def write(self, event: Event) -> None:
        self._log.append(event)

    def request(self, call: int, request: Request) -> None:
        messages = tuple(map(self._stored_once, request.messages))
        tools = None if request.tools == self._tools else request.tools
        self._tools = request.tools
        self.write(Asked(call, request.role, messages, request.sampling, tools))

    def _stored_once(self, message: Message) -> Message | int:
        key = msgspec.json.encode(message)
        if key in self._numbers:
            return self._numbers[key]
        self._numbers[key] = len(self._numbers)
        return message
