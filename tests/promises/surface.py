"""The public API and command line, a fact a line.

python -m tests.promises.surface > tests/promises/surface.txt
"""

import dataclasses
import inspect
from importlib import import_module
from typing import get_args, get_type_hints

import msgspec
import typer.main

from metaharness.cli import app
from metaharness_rl.cli import app as train

MODULES = "metaharness", "metaharness.api", "metaharness.bpe", "metaharness_rl.api"


def surface():
    returned, lines = {}, []
    for name in MODULES:
        lines += _of_value(name, import_module(name), returned)
    for kind in returned.values():
        lines += (f"result {kind.__name__}.{name}" for name in _fields(kind))
    for name, commands in ("metaharness", app), ("metaharness train", train):
        lines += _of_command(name, typer.main.get_command(commands))
    return sorted(set(lines))


def _of_value(name, value, returned):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from _of_value(f"{name}.{member}", getattr(value, member), returned)
        return
    yield name
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    if not name.endswith(("Result", "Collected", "Trained")):  # which users only read
        yield from _of_parameters(name, value)
    if inspect.isclass(value) and ".bpe." in name:  # the others are records
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if not member.startswith("_"):
                yield from _of_value(f"{name}.{member}", method, returned)
    elif inspect.isfunction(value):
        _collect(get_type_hints(value).get("return"), returned)


def _of_parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        place = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        yield f"{name}: {each.name} {place}{', required' * (each.default is each.empty)}"


def _fields(kind):
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(kind)}
    return get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}


def _collect(kind, returned):
    if _fields(kind) and kind not in returned:
        returned[kind] = kind
        for inner in _fields(kind).values():
            _collect(inner, returned)
    for inner in get_args(kind):
        _collect(inner, returned)


def _of_command(name, command):
    yield name
    for each in command.params:
        yield from (f"{name}: {flag}{', required' * each.required}" for flag in each.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _of_command(f"{name} {word}", inner)


if __name__ == "__main__":
    print(*surface(), sep="\n")
