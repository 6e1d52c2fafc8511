"""Sends a request: under the budget, at the provider's pace, and again if it is worth it."""

import asyncio
import json
import logging
import math
import random
from collections.abc import Callable, Mapping
from itertools import count

import msgspec

from metaharness import keys
from metaharness.calls.ledger import Ledger, Released, Settled
from metaharness.calls.throttle import Throttle
from metaharness.errors import BadRequest, ContextOverflow, ModelError, Refused, Unavailable
from metaharness.types import Message, Model, Price, Reply, Request, Sampling, Usage

log = logging.getLogger("metaharness")

FIRST_WAIT = 0.5
LONGEST_WAIT = 30
THROTTLED_PATIENCE = (
    4  # a provider that says "slow down" is alive, and gets this many times the tries
)

Worst = tuple[int, float | None]  # tokens and dollars
Keep = Callable[[Reply, Settled], None]


def worst_case(price: Price | None, request: Request) -> Worst:
    """The most tokens and dollars that a resolved request can cost.

    No token is shorter than a byte. The rest allows for a chat template and for the text that a
    provider adds around tools.
    """
    size = len(msgspec.json.encode((request.messages, request.tools)))
    prompt, reply = size + 100 + (1000 if request.tools else 0), request.sampling.max_tokens or 0
    if price is None:
        return prompt + reply, None
    usages = Usage(prompt, reply), Usage(prompt, reply, cache_write_tokens=prompt)
    return prompt + reply, max(map(price.cost, usages))


def _storable(reply: Reply) -> Reply:
    """A model can write half of a surrogate pair, which UTF-8 cannot hold; or a key."""
    try:
        data = msgspec.json.encode(reply)
    except UnicodeEncodeError:
        data = json.dumps(msgspec.to_builtins(reply), ensure_ascii=False).encode(errors="replace")
    return msgspec.json.decode(keys.masked(data), type=Reply)


class Gateway:
    def __init__(self, models: Mapping[str, Model], ledger: Ledger, retries: int) -> None:
        self.models, self.ledger, self._retries = models, ledger, retries
        slowest_last = sorted(models.values(), key=lambda m: -(m.requests_per_minute or math.inf))
        shared = {m.identity.get("model"): Throttle(m.requests_per_minute) for m in slowest_last}
        self._throttles = {role: shared[m.identity.get("model")] for role, m in models.items()}
        self._overran = False
        self._refused: Refused | None = None

    async def send(self, request: Request, seed: int, keep: Keep) -> None:
        """Hand `keep` the reply and its entry in the ledger, before anything else can fail."""
        try:
            await self._persist(request, seed, keep)
        except ContextOverflow:
            raise
        except BadRequest as error:
            await self._probe(request.role, error)
            await self._persist(request, seed, keep)  # only a second 400 is the request's fault

    async def _probe(self, role: str, error: BadRequest) -> None:
        """A 400 can mean a bad request or a bad account. A trivial request tells which."""
        sampling = self.models[role].resolve(Sampling(max_tokens=16))
        probe = Request((Message("user", "Reply with OK."),), sampling=sampling, role=role)
        try:
            await self._persist(probe, 0, lambda *_: None)
        except BadRequest:
            self._refused = Refused(f"The {role} model turns down every request: {error}")
            raise self._refused from error

    async def _persist(self, request: Request, seed: int, keep: Keep) -> None:
        throttle = self._throttles[request.role]
        for failures in count():
            try:
                async with throttle.slot():
                    await self._attempt(request, seed, keep)
                return
            except Refused as error:
                self._refused = error
                raise
            except Unavailable as error:
                if failures >= self._retries * (THROTTLED_PATIENCE if error.throttled else 1):
                    raise
                backoff = min(FIRST_WAIT * 2**failures, LONGEST_WAIT) * random.uniform(0.5, 1)
                wait = backoff if error.retry_after is None else error.retry_after
                if wait > LONGEST_WAIT:
                    log.warning(f"Waiting {wait:.0f} seconds, as the provider asks: {error}")
                if error.throttled:
                    throttle.push_back(wait)
                await asyncio.sleep(wait)

    async def _attempt(self, request: Request, seed: int, keep: Keep) -> None:
        model = self.models[request.role]
        tokens, usd = worst_case(model.price, request)
        call = await self.ledger.reserve(request.role, usd, tokens, model.identity.get("model", ""))
        entry: Settled | Released | None = None
        try:
            if self._refused:
                raise Refused(str(self._refused))
            reply = _storable(await model.complete(request, seed))
            usd = model.price.cost(reply.usage) if model.price else None
            entry = Settled(call, usd, reply.usage, reply.version)
            keep(reply, entry)
        except ModelError as error:
            entry = None if error.billable else Released(call)
            raise
        finally:
            self.ledger.close(entry)
        if reply.usage.tokens > tokens and not self._overran:
            self._overran = True
            log.warning(
                f"A call used {reply.usage.tokens} tokens, over the {tokens} reserved for it. "
                "With this server, the last calls of a run can pass a cap."
            )
