"""Parameters that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from metaharness.options import Options

Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Tasks = Annotated[
    str, typer.Option(help="alfworld[:PATH], household, classify:PATH or python:MODULE:FACTORY.")
]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's `options` parameter into one option for each field of `Options`."""
    fields = dataclasses.fields(Options)

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        options = Options(**{field.name: given.pop(field.name) for field in fields})
        command(options=options, **given)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    parameters = [*own, *map(_parameter, fields)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind: Any = list[str] if field.type == Sequence[str] else field.type
    option = typer.Option(help=field.metadata["help"])
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[kind, option],
    )
