"""Typed TOML files, with errors that name the file, the line and the nearest valid key."""

import re
import tomllib
import unicodedata
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from metaharness.core.errors import InputError, nearest

T = TypeVar("T")


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a settings file."""


def decode(data: bytes, schema: type[T], name: str, error: type[InputError] = InputError) -> T:
    try:
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text)
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as cause:
        hint = _odd_character(data, cause)
        raise error(f"{name} is not valid TOML in UTF-8: {cause}.{hint}") from None
    if problem := _fault(document, inspect.type_info(schema), ()):
        path, message = problem
        raise error(f"{locate(text, name, path)}: {message}")
    try:
        return msgspec.convert(document, schema)
    except msgspec.ValidationError as cause:
        message, _, where = str(cause).partition(" - at `$")
        path = tuple(re.findall(r"[a-z_]+", where))
        key = f"{'.'.join(path)}: " if path else ""
        raise error(f"{locate(text, name, path)}: {key}{message.replace(' | null', '')}.") from None


def _odd_character(data: bytes, cause: Exception) -> str:
    """One that looks right in an editor, such as a no-break space or a curly quote."""
    if not (place := re.search(r"line (\d+), column (\d+)", str(cause))):
        return ""
    line = data.decode("utf-8-sig").replace("\r\n", "\n").split("\n")[int(place[1]) - 1]
    if (found := line[int(place[2]) - 1 : int(place[2])]) == "\r":
        return " Its lines end as on the old Mac OS. Save it with Unix or Windows line ends."
    if "\\" in line:
        return " A backslash in double quotes starts an escape; use single quotes."
    return "" if found.isascii() else f" Retype the {unicodedata.name(found, 'character')} there."


def locate(text: str, name: str, path: tuple[str, ...]) -> str:
    """`name, line N` for the key at `path`, found by following its parts down the file."""
    position = 0
    for key in path:
        pattern = re.compile(rf"^[^#\n]*?(?<![\w-]){re.escape(key)}[\"']?\s*[=.\]]", re.MULTILINE)
        if match := pattern.search(text, position):
            position = match.start()
    return f"{name}, line {text.count(chr(10), 0, position) + 1}" if path else name


def _fault(
    value: Any, kind: inspect.Type, path: tuple[str, ...]
) -> tuple[tuple[str, ...], str] | None:
    """The first unknown key or choice. msgspec would refuse it too, but offer no valid one."""
    children: list[tuple[Any, inspect.Type, tuple[str, ...]]] = []
    match kind, value:
        case inspect.StructType() | inspect.DataclassType(), dict():
            fields = {field.encode_name: field.type for field in kind.fields}
            for key in value:
                if key in fields:
                    children.append((value[key], fields[key], (*path, key)))
                elif isinstance(kind, inspect.DataclassType) or kind.forbid_unknown_fields:
                    return (*path, key), f"unknown key {key!r}. {nearest(key, fields)}"
        case inspect.DictType(), dict():
            children = [(item, kind.value_type, (*path, key)) for key, item in value.items()]
        case inspect.VarTupleType(), list():
            children = [(item, kind.item_type, path) for item in value]
        case inspect.UnionType(), _:
            children = [(value, option, path) for option in kind.types]
        case inspect.LiteralType(), _ if value not in kind.values:
            choices = ", ".join(map(repr, kind.values))
            return path, f"{'.'.join(path)} cannot be {value!r}. Choose from: {choices}."
    return next(filter(None, (_fault(*child) for child in children)), None)
