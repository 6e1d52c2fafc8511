"""A harness's prompt templates, checked when they load and rendered in Jinja's sandbox."""

import time
from collections.abc import Mapping
from traceback import extract_tb
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from metaharness.errors import BrokenHarness, nearest
from metaharness.limits import TEMPLATE

MAX_SECONDS = 5

TURN_VARIABLES = frozenset(
    {"goal", "instructions", "task_type", "wants_answer", "opening", "observation", "admissible"}
    | {"history", "turn", "turns_left", "advice", "tools", "examples", "settings", "vars"}
    | {"belief", "progress", "experience", "unread_lessons", "learning", "retrieved", "summary"}
)
CONSOLIDATION_VARIABLES = frozenset(
    {"lessons", "episodes", "pending", "task_types", "settings", "vars"}
)

_PLAIN = frozenset({str, int, float, bool})
_SAFE: set[tuple[type, str]] = set()


class _Compiler(CodeGenerator):
    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        node.iter = nodes.Call(nodes.EnvironmentAttribute("paced"), [node.iter], [], None, None)
        super().visit_For(node, frame)


class _Environment(ImmutableSandboxedEnvironment):
    """Templates run in the host's process, so this also stops the ways to hang or exhaust it."""

    code_generator_class = _Compiler
    intercepted_binops = frozenset({"*", "**"})
    deadline = float("inf")

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox judges plain data by its owner's type and its name, so once is enough."""
        if (key := (type(obj), attribute)) in _SAFE and type(
            value := getattr(obj, attribute, None)
        ) in _PLAIN:
            return value
        value = super().getattr(obj, attribute)
        if type(value) in _PLAIN and self.is_safe_attribute(obj, attribute, value):
            _SAFE.add(key)
        return value

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and abs(right) > 100:
            raise SecurityError("the exponent is too large")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and len(items) * times > TEMPLATE:
                raise SecurityError("the repeated value is too large")
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > self.deadline:
            raise SecurityError(f"rendering took more than {MAX_SECONDS} seconds")
        return super().call(context, function, *args, **kwargs)

    def paced(self, items: Any) -> Any:
        """Every loop starts with a call to this, and so with a look at the clock."""
        return items


class Templates:
    def __init__(self, files: Mapping[str, str]) -> None:
        self._jinja = _Environment(
            loader=jinja2.DictLoader(files),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        for name, source in files.items():
            if name.endswith(".j2"):
                self._check(name, source)

    def render(self, name: str, variables: Mapping[str, Any]) -> str:
        self._jinja.deadline = time.thread_time() + MAX_SECONDS
        parts, size = [], 0
        try:
            for part in self._jinja.get_template(name).generate(variables):
                parts.append(part)
                size += len(part)
                if size > TEMPLATE:
                    raise SecurityError(f"its output passes {TEMPLATE:,} characters")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise BrokenHarness(f"{name}{_line(error)}: {cause}.") from None
        return "".join(parts).strip()

    def _check(self, name: str, source: str) -> None:
        """Find bad syntax and undefined variables, in branches that may never run too."""
        try:
            tree = self._jinja.parse(source)
            unknown = meta.find_undeclared_variables(tree)
            self._jinja.get_template(name)  # compiled now, so that a sandbox's children share it
        except jinja2.TemplateSyntaxError as error:
            raise BrokenHarness(f"{name}, line {error.lineno}: {error.message}") from None
        valid = {
            "system.md.j2": TURN_VARIABLES,
            "turn.md.j2": TURN_VARIABLES,
            "compact.md.j2": TURN_VARIABLES,
            "consolidate.md.j2": CONSOLIDATION_VARIABLES,
        }.get(name)
        if valid is None:  # included by another template, or rendered by a hook
            return
        unknown -= valid | {node.name for node in tree.find_all(nodes.Name) if node.ctx == "store"}
        for node in tree.find_all(nodes.Name):
            if node.name in unknown:
                raise BrokenHarness(
                    f"{name}, line {node.lineno}: undefined variable {node.name!r}. "
                    + nearest(node.name, valid)
                )


def _line(error: Exception) -> str:
    lines = [f.lineno for f in extract_tb(error.__traceback__) if f.filename == "<template>"]
    return f", line {lines[0]}" if lines else ""
