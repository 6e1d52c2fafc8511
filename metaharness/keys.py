"""The keys in this process's environment, which nothing that we write or pass on may hold."""

import os
import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

NAME = re.compile(r"(APIKEY|_KEY|_TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
VALUE = re.compile(r'((?!["\\<])[ -~]){16,}')  # the same in JSON, and no placeholder or <|token|>

_known: dict[bytes, str] = {}  # each with its variable


def remember(*variables: str) -> None:
    """Those that are named as keys are, and these. Reading the environment each time is slow."""
    for name, value in os.environ.items():
        key, named = value.strip(), name in variables or NAME.search(name)
        if named and VALUE.fullmatch(key) and not os.path.exists(key):  # noqa: PTH110  # never raises
            _known[key.encode()] = name


def held_in(data: bytes) -> str | None:
    """The variable of a key that `data` holds."""
    return next((name for key, name in _known.items() if key in data), None)


def masked(data: bytes) -> bytes:
    """Of the same length, since a trace refers to places in its texts."""
    for key in _known:
        data = data.replace(key, b"[key]".ljust(len(key), b"*"))
    return data


def without_keys(value: T) -> T:
    """A text or a struct."""
    data = msgspec.json.encode(value)
    return msgspec.json.decode(masked(data), type=type(value)) if held_in(data) else value
