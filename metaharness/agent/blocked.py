"""Says in the trace which connections the sandbox blocked, even if the program hides the error.

Python and node report theirs, through the files in `reporters/`. Of any other client, the kernel's
counters tell only that something failed.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from metaharness.core.types import Service

REPORTERS = Path(__file__).with_name("reporters")
TOPIC = "blocked"
MOST = 20  # notes an episode
TICK = 0.1  # seconds
# A refused connection, one with no route, and a question for a name server.
COUNTERS = ("Tcp:", "AttemptFails"), ("Ip:", "OutNoRoutes"), ("Udp:", "NoPorts")
PROVIDERS = "api.openai.com", "api.anthropic.com"
UNNAMED = (
    "A connection failed, as the sandbox has no network. The client did not say where to. If the "
    "program needs a service, pass --allow-host HOST:PORT."
)


class Blocked:
    def __init__(
        self, log: Path, allowed: Sequence[Service], note: Callable[[str, str], None]
    ) -> None:
        self._log, self._note = log, note
        self._allowed = {str(service) for service in allowed}
        self._names = {each.address: each.host for each in allowed if each.is_named}
        self._reported, self._failures = False, _failures()
        self.said: list[str] = []

    def variables(self) -> dict[str, str]:
        """With `REPORTERS` first on PYTHONPATH."""
        preload = f'--require "{REPORTERS / "connections.cjs"}"'
        return {"METAHARNESS_CONNECTIONS": str(self._log), "NODE_OPTIONS": preload}

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """An episode that meets a limit is ended from outside, so notes cannot wait for its end."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(TICK)
                if os.access(self._log, os.F_OK):  # it seldom is, and this is cheaper than opening
                    self._read()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
            self.look()

    def look(self) -> None:
        failures = _failures()
        self._read()
        if failures > self._failures and not self._reported:
            self._say(UNNAMED)

    def _read(self) -> None:
        with suppress(OSError), self._log.open(errors="replace") as file:
            for host, port in re.findall(r"(?m)^([\w.:-]{1,253}) (\d{1,5})\n", file.read(1 << 16)):
                self._reported = True
                self._explain(self._names.get(host, host).lower(), int(port))

    def _explain(self, host: str, port: int) -> None:
        place = str(Service("localhost" if host == "::1" else host, port, ""))
        if host in PROVIDERS:
            self._say(
                f"The sandbox blocked a connection to {place}. To reach its model, the program "
                "must take the address from OPENAI_BASE_URL or ANTHROPIC_BASE_URL, as the SDKs do."
            )
        elif port and place not in self._allowed:
            self._say(
                f"The sandbox blocked a connection to {place}. Model calls must go to "
                f"OPENAI_BASE_URL. To allow another service, pass --allow-host {place}."
            )
        elif not port and host not in self._names.values():
            self._say(
                f"The sandbox does not know the host {host}. To allow it, pass --allow-host "
                f"{host}:PORT."
            )

    def _say(self, text: str) -> None:
        if text not in self.said and len(self.said) < MOST:
            self.said.append(text)
            self._note(TOPIC, text)


def _failures() -> int:
    """In this network namespace, so far."""
    with suppress(OSError, KeyError, ValueError):
        rows = [row.split() for row in Path("/proc/net/snmp").read_text().splitlines()]
        counts = {
            (names[0], name): value
            for names, values in zip(rows[::2], rows[1::2], strict=True)
            for name, value in zip(names, values, strict=True)
        }
        return sum(int(counts[counter]) for counter in COUNTERS)
    return 0
