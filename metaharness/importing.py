"""Finds a function of the user's, named as MODULE:FUNCTION or FILE.py:FUNCTION."""

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from metaharness.errors import InputError, nearest

_folders: set[Path] = set()  # where the user's modules have been sought


@dataclass(frozen=True)
class Imported:
    function: Callable[..., Any]
    name: str  # MODULE:FUNCTION, without a path
    source: bytes  # of the module, or of all that a package holds


def import_function(module_name: str, function: str) -> Imported:
    """A module is sought in the working folder first. What it raises as it loads is passed on."""
    file = Path(module_name).resolve() if module_name.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"There is no file {module_name}.")
    folder, module_name = (file.parent, file.stem) if file else (Path.cwd(), module_name)
    _folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    module = importlib.import_module(module_name)
    if file and Path(module.__file__ or "").resolve() != file:
        raise InputError(f"Another module is named {module_name}. Rename {file.name}.")
    if not callable(found := getattr(module, function, None)):
        functions = (name for name, value in vars(module).items() if inspect.isfunction(value))
        raise InputError(
            f"{module_name} has no function {function!r}. {nearest(function, functions)}"
        )
    return Imported(found, f"{module_name}:{function}", _source(module))


def is_the_user_s(module: ModuleType) -> bool:
    """Whether it lies beside a function that the user named, and is not installed."""
    path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    installed = "site-packages" in path.parts or path.is_relative_to(sys.base_prefix)
    ours = getattr(module, "__name__", "").startswith(("metaharness", "__main__"))
    return not (installed or ours or _folders.isdisjoint(path.parents))


def _source(module: ModuleType) -> bytes:
    if not module.__file__:
        return b""
    file = Path(module.__file__)
    files = sorted(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    return b"".join(each.read_bytes() for each in files)


def described(error: BaseException) -> str:
    """An exception of the user's code, and the line that raised it."""
    frame = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
