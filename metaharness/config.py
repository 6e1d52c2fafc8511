"""`metaharness.toml` in the working folder: defaults for options, and `[models.NAME]` tables."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from metaharness.core import toml
from metaharness.core.options import Options, Strategy
from metaharness.models import ModelTable

FILE = "metaharness.toml"

_SEVERAL = str | list[str]
_TYPES: dict[Any, Any] = {Path | None: str, Sequence[str]: _SEVERAL}
_LISTS = {f.name for f in (*fields(Options), *fields(Strategy)) if f.type == Sequence[str]}


def _keys(group: Any) -> dict[str, Any]:
    return {f.name: _TYPES.get(f.type, f.type) for f in fields(group)}


_SHARED = {"tasks": str, "model": str} | _keys(Options)
del _SHARED["out"]  # two runs cannot share a folder


def _table(name: str, keys: dict[str, Any]) -> Any:
    optional = [(key, kind | None, None) for key, kind in keys.items()]
    return msgspec.defstruct(name, optional, bases=(toml.Table,), omit_defaults=True)


_KEYS = {
    "eval": _SHARED | {"harness": _SEVERAL, "model": _SEVERAL, "split": str, "online": bool},
    "search": _SHARED | {"proposer": str} | _keys(Strategy),
    "gate": _SHARED | {"margin": float, "max_repeats": int},
    "ablate": _SHARED | {"margin": float},
    "transfer": _SHARED | {"tasks": _SEVERAL, "model": _SEVERAL},
    "fork": _SHARED,
    "rescore": _SHARED,
}
_Config = _table(
    "Config",
    _KEYS["search"]
    | _KEYS["eval"]
    | {command: _table(command, keys) for command, keys in _KEYS.items()}
    | {"models": dict[str, ModelTable]},
)


def _read() -> Any:
    path = Path(FILE)
    return toml.decode(path.read_bytes() if path.is_file() else b"", _Config, FILE)


def model_tables() -> dict[str, ModelTable]:
    return _read().models or {}


def defaults(command: str) -> dict[str, Any]:
    """The file's top-level options, under those of the command's own table."""
    document = msgspec.to_builtins(_read())
    shared = {key: value for key, value in document.items() if key in _KEYS.get(command, _SHARED)}
    own: dict[str, Any] = shared | document.get(command, {})
    return own | {key: [own[key]] for key in own.keys() & _LISTS if isinstance(own[key], str)}
