"""The keys in this process's environment, which nothing that we write or pass on may hold."""

import os
import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

NAME = re.compile(r"(API_?KEY|ACCESS_KEY|SECRET_KEY|_TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
VALUE = re.compile(r"[\w+=.~:-][\w+/=.~:-]{15,}", re.ASCII)  # not a placeholder, and not a path

_known: dict[bytes, str] = {}  # each with its variable


def remember(*variables: str) -> None:
    """Those that are named as keys are, and these. Reading the environment each time is slow."""
    for name, value in os.environ.items():
        if (name in variables or NAME.search(name)) and VALUE.fullmatch(value.strip()):
            _known[value.strip().encode()] = name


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
