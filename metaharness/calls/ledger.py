"""A run's spend. A call's worst case is on disk before the call is sent."""

import asyncio
import logging
from pathlib import Path

from msgspec import Struct

from metaharness.errors import BudgetSpent, InputError
from metaharness.storage import Log
from metaharness.types import Record, Usage

log = logging.getLogger("metaharness")


class Amount(Struct, frozen=True):
    usd: float = 0
    tokens: float = 0
    calls: float = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.usd + other.usd, self.tokens + other.tokens, self.calls + other.calls)

    def __mul__(self, factor: float) -> "Amount":
        return Amount(self.usd * factor, self.tokens * factor, self.calls * factor)

    def over(self, cap: "Amount") -> str | None:
        """The first cap that this amount passes, as the option that sets it."""
        units = ("usd", "tokens", "calls")
        return next((f"--budget-{u}" for u in units if getattr(self, u) > getattr(cap, u)), None)


UNLIMITED = Amount(float("inf"), float("inf"), float("inf"))


class Reserved(Record, frozen=True, tag="reserved"):
    id: int
    role: str
    usd: float | None
    tokens: int
    model: str = ""


class Settled(Record, frozen=True, tag="settled"):
    id: int
    usd: float | None
    usage: Usage
    version: str


class Released(Record, frozen=True, tag="released"):
    """The provider turned the call away, so it cost nothing."""

    id: int


Entry = Reserved | Settled | Released


class Ledger:
    def __init__(self, path: Path, cap: Amount = UNLIMITED) -> None:
        self.cap = cap
        self.held = Amount()  # kept back for later, such as a search's verdict
        self.dearest_call = Amount()  # the room that a last call of the policy may need
        self.usage = Usage()
        self.priced = True
        self._settled = Amount()
        self._open: dict[int, Reserved] = {}  # in flight, or lost and so charged for good
        self._open_total = Amount()
        self._in_flight = 0
        self._next_id = 0
        self._versions: dict[tuple[str, str], set[str]] = {}
        self._changed = asyncio.Event()
        self.log = Log(path)
        for entry in self.log.read(Entry):
            self._apply(entry)
        self._lost = set(self._open)

    @property
    def spent(self) -> Amount:
        """What the caps see: replies at their price, and every other call at its worst case."""
        return self._settled + self._open_total

    @property
    def confirmed(self) -> Amount:
        return self._settled

    def require(self, amount: Amount, purpose: str) -> None:
        if option := (self.spent + self.held + amount).over(self.cap):
            kept = ", after what is kept for the verdict" if self.held.calls else ""
            raise BudgetSpent(f"{option} has no room for {purpose}{kept}. Raise it to go on.")

    async def reserve(self, role: str, usd: float | None, tokens: int, model: str = "") -> int:
        """Wait for room under the caps. Calls in flight make some, as they settle for less."""
        worst = Amount(usd or 0, tokens, 1)
        while self._in_flight and (self.spent + self.held + worst).over(self.cap):
            self._changed.clear()
            await self._changed.wait()
        self.require(worst, f"another call, which could take {tokens:,} tokens")
        entry = Reserved(self._next_id, role, usd, tokens, model)
        self._record(entry)
        self._in_flight += 1
        return entry.id

    def close(self, entry: Settled | Released | None) -> None:
        """End a call. With no entry its fate is unknown, and it stays charged."""
        self._in_flight -= 1
        self._changed.set()
        if entry:
            self._record(entry)

    def recover(self, entry: Settled) -> None:
        """Settle a call that is not lost after all: a kill came just after its reply was kept."""
        if entry.id in self._lost:
            self._lost.remove(entry.id)
            self._record(entry)

    def _record(self, entry: Entry) -> None:
        self.log.append(entry)
        self._apply(entry)

    def _apply(self, entry: Entry) -> None:
        if isinstance(entry, Reserved):
            self._open[entry.id] = entry
            self._open_total += Amount(entry.usd or 0, entry.tokens, 1)
            self._next_id = entry.id + 1
            if entry.role == "policy" and entry.tokens > self.dearest_call.tokens:
                self.dearest_call = Amount(entry.usd or 0, entry.tokens)
            self.priced &= entry.usd is not None
            return
        if not (reserved := self._open.pop(entry.id, None)):
            raise InputError(f"{self.log.path} is damaged: call {entry.id} was never reserved.")
        self._open_total += Amount(reserved.usd or 0, reserved.tokens, 1) * -1
        if not self._open:
            self._open_total = Amount()  # leaves no rounding behind
        if isinstance(entry, Settled):
            self._settled += Amount(entry.usd or 0, entry.usage.tokens, 1)
            self.usage += entry.usage
            self._watch_version(reserved, entry.version)

    def _watch_version(self, call: Reserved, version: str) -> None:
        seen = self._versions.setdefault((call.role, call.model), set())
        if version and seen and version not in seen:
            earlier = ", ".join(sorted(seen))
            log.warning(f"The {call.role} model changed in this run, from {earlier} to {version}.")
        seen.update([version] if version else [])
