"""A harness's Python: `hooks.py` and `checks.py`."""

import ast
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any

from metaharness.errors import BrokenHarness

KNOWN = {
    "checks.py": ("before_finish", "each_turn"),
    "hooks.py": ("variables", "messages", "action", "observation", "belief", "learn", "run"),
}


class Source:
    """The harness's Python, compiled but not run, so it is safe to load anywhere."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = {name: text for name, text in files.items() if name.endswith(".py")}
        self.code: dict[str, CodeType] = {}
        self.defined: dict[str, str] = {}  # hook -> its file
        for name, text in self.files.items():
            if name not in KNOWN:
                raise BrokenHarness(f"{name} would never run. Move it into hooks.py or checks.py.")
            try:
                tree = ast.parse(text, name)
                self.code[name] = compile(tree, name, "exec")
            except (SyntaxError, ValueError) as error:
                raise BrokenHarness(f"{name} is not valid Python: {error}.") from None
            self.defined |= dict.fromkeys(_hooks_in(name, tree), name)

    def explain(self, error: BaseException) -> str:
        """An exception with the harness's own frames, and no path of the machine."""
        lines = [f"{type(error).__name__}: {error}"]
        for frame in traceback.extract_tb(error.__traceback__)[-20:]:
            if frame.filename in self.files and frame.lineno:
                source = self.files[frame.filename].split("\n")[frame.lineno - 1].strip()
                lines.append(f"  {frame.filename}, line {frame.lineno}, in {frame.name}: {source}")
        return "\n".join(lines)


def _hooks_in(name: str, tree: ast.Module) -> list[str]:
    functions = [n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)]
    hooks = [
        function
        for function in functions
        if function in KNOWN[name] or (name == "hooks.py" and function.startswith("tool_"))
    ]
    if functions and not hooks:
        raise BrokenHarness(
            f"{name} defines {', '.join(functions)}, and none would be called. "
            f"Its hooks are named {', '.join(KNOWN[name])}."
        )
    return hooks


class Hooks:
    """The hooks of one job. Their modules run afresh, so no global outlives an episode."""

    def __init__(self, source: Source) -> None:
        modules = {}
        for name, code in source.code.items():
            module = modules[name] = ModuleType(f"harness_{name.removesuffix('.py')}")
            sys.modules[module.__name__] = module  # dataclasses look their module up here
            try:
                exec(code, vars(module))
            except Exception as error:
                raise BrokenHarness(f"{name} does not load. {source.explain(error)}") from None
        self._functions: dict[str, Callable[..., Any]] = {
            hook: getattr(modules[name], hook) for hook, name in source.defined.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    async def call(self, name: str, default: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What the hook returns, or `default` if it returns None or does not exist."""
        if name not in self._functions:
            return default
        result = self._functions[name](*args, **kwargs)
        if inspect.isawaitable(result):
            result = await result
        return default if result is None else result

    async def text(self, name: str, default: str, /, *args: Any, **kwargs: Any) -> str:
        result = await self.call(name, default, *args, **kwargs)
        if not isinstance(result, str):
            raise TypeError(f"{name} must return text or None, not {type(result).__name__}")
        return result
