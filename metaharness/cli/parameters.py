"""Parameters that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

HARNESS = "A shipped name, a folder, a git revision or REV:PATH."
TASKS = (
    "alfworld[:PATH], household, classify:PATH, math:PATH, terminal:PATH, migration[:TURNS] or "
    "python:MODULE:FACTORY."
)
MODEL = "openai/NAME, anthropic/NAME, litellm/ROUTE, local/ID, vllm/ID or a [models] name."

Harness = Annotated[str, typer.Argument(help=HARNESS)]
Tasks = Annotated[str, typer.Option(help=TASKS)]
Model = Annotated[str, typer.Option(help=MODEL)]
Split = Annotated[str | None, typer.Option(help="train, dev (the default) or test.")]
Trust = Annotated[bool, typer.Option("--trust", help="Run its Python in this process.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the input and estimate the cost.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass, such as `Options`, into an option a field."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in parameters.items()
        if dataclasses.is_dataclass(each.annotation)
    }

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(
                **{f: given.pop(f) for f in group.__dataclass_fields__ if f in given}
            )
        command(**given)

    spread = [each for name, each in parameters.items() if name not in groups]
    spread += [_parameter(f) for group in groups.values() for f in dataclasses.fields(group)]
    wrapper.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return wrapper


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind: Any = list[str] if field.type == Sequence[str] else field.type
    choices = f"[{'|'.join(get_args(kind))}]" if get_origin(kind) is Literal else None
    option = typer.Option(help=field.metadata["help"], metavar=choices)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[str if choices else kind, option],
    )
