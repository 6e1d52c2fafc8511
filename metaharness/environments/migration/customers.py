"""The customers of one task, as the new store should come to hold them."""

from collections.abc import Iterator
from datetime import date, timedelta
from random import Random
from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")

PAGE = 4  # customers
Number = Annotated[int, msgspec.Meta(ge=-(10**12), le=10**12)]
Email = Annotated[str, msgspec.Meta(pattern=r"^[^@\sA-Z]+@[^@\sA-Z]+\Z", max_length=200)]

_PLACES = (
    "Harbour",
    "Zürich",
    "São Paulo",
    "Kraków",
    "Land's End",
    "Reykjavík",
    "北京",
    "Hill & Dale",
)
_TRADES = "Bakery", "Printers", "Textiles", "Café", "Logistics", "Optics", "Tea Rooms", "Cycles"
_FORMS = "Ltd", "GmbH", "S.A.", "& Co.", "Inc.", "Co-op"


class Customer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    legacy_id: Number
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    email: Email | None
    joined: date
    balance_cents: Number


def generate(random: Random, count: int) -> list[Customer]:
    """Ids have gaps, so that none can be guessed."""
    customers, id = [], 1000
    for has_email, _ in zip(dealt(random, [False] + [True] * 15), range(count), strict=False):
        id += random.randint(1, 9)
        name = " ".join(map(random.choice, (_PLACES, _TRADES, _FORMS)))
        email = f"{random.choice(('sales', 'office', 'post'))}{id}@example.com"
        joined = date(1998, 1, 1) + timedelta(random.randrange(9000))
        balance = random.randint(-60_000, 300_000)
        customers.append(Customer(id, name, email if has_email else None, joined, balance))
    return customers


def dealt(random: Random, deck: list[T]) -> Iterator[T]:
    """The deck, shuffled again and again. So even the shortest task meets each trouble."""
    while True:
        yield from random.sample(deck, len(deck))
