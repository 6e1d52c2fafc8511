"""One episode's calls. A reply is recorded when it arrives, and never paid for again."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from metaharness.calls.gateway import Gateway, Worst, worst_case
from metaharness.calls.ledger import Amount, Settled
from metaharness.errors import BrokenHarness, nearest
from metaharness.storage import Log, digest
from metaharness.types import Price, Record, Reply, Request


class Recorded(Record, frozen=True):
    key: str
    reply: Reply
    usd: float | None
    call: int = -1  # in the ledger


def paid_for(path: Path) -> Amount:
    """What the replies in a file cost."""
    replies = Log(path).read(Recorded)
    return sum((Amount(each.usd or 0, each.reply.usage.tokens, 1) for each in replies), Amount())


class Calls(Protocol):
    """An episode's way to its models, from this process or from another machine."""

    async def prepare(self, request: Request) -> tuple[Request, Worst]:
        """The request as it will be sent, and the most that it can cost."""

    async def complete(self, request: Request) -> tuple[Recorded, bool]:
        """The reply to a prepared request, and whether it had been paid for already."""

    async def for_host(self, request: Request) -> tuple[Recorded, bool]:
        """As `complete`, in a role that the agent may not have."""


class Caller:
    """`path` holds the replies of one task and repeat, whichever harness asked for them."""

    def __init__(self, gateway: Gateway, roles: Collection[str], path: Path, seed: int) -> None:
        self._gateway, self._roles, self._seed = gateway, roles, seed
        self.log = Log(path)
        self._recorded = {record.key: record for record in self.log.read(Recorded)}
        self._asked: Counter[str] = Counter()
        for each in self._recorded.values():
            gateway.ledger.recover(
                Settled(each.call, each.usd, each.reply.usage, each.reply.version)
            )

    def resolve(self, request: Request) -> Request:
        """The request as it will be sent."""
        if request.role not in self._roles:
            raise BrokenHarness(
                f"No model has the role {request.role!r}; the user binds one with "
                f"--role {request.role}=MODEL. {nearest(request.role, self._roles)}"
            )
        sampling = request.sampling
        if not request.messages or (sampling.max_tokens is not None and sampling.max_tokens < 1):
            raise BrokenHarness("A request needs a message, and max_tokens of 1 or more.")
        return replace(request, sampling=self._gateway.models[request.role].resolve(sampling))

    def price(self, role: str) -> Price | None:
        return self._gateway.models[role].price

    async def prepare(self, request: Request) -> tuple[Request, Worst]:
        request = self.resolve(request)
        return request, worst_case(self.price(request.role), request)

    async def complete(self, request: Request) -> tuple[Recorded, bool]:
        return await self._reply_to(request)

    async def for_host(self, request: Request) -> tuple[Recorded, bool]:
        sampling = self._gateway.models[request.role].resolve(request.sampling)
        return await self._reply_to(replace(request, sampling=sampling))

    async def _reply_to(self, request: Request) -> tuple[Recorded, bool]:
        asked = digest(self._seed, dict(self._gateway.models[request.role].identity), request)
        self._asked[asked] += 1
        key = digest(asked, self._asked[asked])[:32]
        if key in self._recorded:
            return self._recorded[key], True

        def keep(reply: Reply, entry: Settled) -> None:
            self._recorded[key] = Recorded(key, reply, entry.usd, entry.id)
            self.log.append(self._recorded[key])

        await self._gateway.send(request, int(key[:7], 16), keep)
        return self._recorded[key], False
