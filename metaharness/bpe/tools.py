"""The four tools as a model meets them: their schemas, and its calls."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from metaharness.bpe.errors import BpeError

_TOOLS = tomllib.loads((Path(__file__).parent / "templates/tools.toml").read_text("utf-8"))
NAMES = tuple(_TOOLS)


def schemas(guide: str, api: str) -> list[dict[str, Any]]:
    """`guide` describes the Belief adapter's `update`."""
    if api not in ("openai", "responses", "anthropic"):
        raise BpeError(f"The tools come for 'openai', 'responses' or 'anthropic', not {api!r}.")
    tools = []
    for name, tool in _TOOLS.items():
        properties = {
            parameter: {"type": "string", "description": text or guide}
            for parameter, text in tool["parameters"].items()
        }
        schema = {"type": "object", "properties": properties, "required": tool.get("required", [])}
        head = {"name": name, "description": tool["description"]}
        forms: dict[str, dict[str, Any]] = {
            "openai": {"type": "function", "function": head | {"parameters": schema}},
            "responses": head | {"type": "function", "parameters": schema, "strict": False},
            "anthropic": head | {"input_schema": schema},
        }
        tools.append(forms[api])
    return tools


def arguments_of(name: str, given: str | Mapping[str, Any] | None) -> dict[str, str]:
    """A call's arguments, whether they came as JSON text or were parsed already."""
    if name not in _TOOLS:
        raise BpeError(f"There is no tool {name!r}. There are {', '.join(NAMES)}.")
    try:
        text = given or "{}" if isinstance(given, str | None) else msgspec.json.encode(dict(given))
        values = msgspec.json.decode(text, type=dict[str, str | int | None])
    except (ValueError, TypeError, RecursionError) as error:
        raise BpeError(
            f"The arguments of {name} must be a JSON object of texts: {error}."
        ) from None
    valid = _TOOLS[name]["parameters"]
    for unknown in values.keys() - valid.keys():
        raise BpeError(f"{name} has no {unknown!r}. It takes {', '.join(valid)}.")
    return {key: "" if values.get(key) is None else str(values[key]) for key in valid}
