"""The commands that spend: `eval` and `search`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from metaharness.cli.parameters import Json, Tasks, with_options
from metaharness.options import ITERATIONS, Options

app = typer.Typer()

Harness = Annotated[
    str, typer.Argument(help="A shipped name, a folder, a git revision or REV:PATH.")
]
Model = Annotated[
    str,
    typer.Option(
        help="openai/NAME, anthropic/NAME, litellm/ROUTE, local/ID, vllm/ID or a [models] name."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the input and estimate the cost.")]


class Configured(TyperCommand):
    """Takes its defaults from metaharness.toml."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from metaharness import config

        ctx.default_map = config.defaults(self.name or "")
        return super().parse_args(ctx, args)


@contextmanager
def running() -> Iterator[None]:
    """Keep what a user's own code prints off standard output, and say how to resume."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        raise typer.Exit(130) from None


def exit_for(stop_reason: str) -> None:
    if stop_reason in ("errored", "refused"):
        raise typer.Exit(1)


@app.command("eval", cls=Configured)
@with_options
def evaluate(
    harness: Harness,
    tasks: Tasks,
    model: Model,
    *,
    options: Options,
    split: Annotated[str | None, typer.Option(help="train, dev (the default) or test.")] = None,
    online: Annotated[
        bool, typer.Option("--online/--no-online", help="Learn from the evaluated tasks.")
    ] = False,
    trust: Annotated[bool, typer.Option("--trust", help="Run its Python in this process.")] = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Run a harness on tasks, and score it."""
    from metaharness import api
    from metaharness.cli import views
    from metaharness.cli.output import print_json

    if dry_run:
        with running():
            guess = api.estimate_eval(harness, tasks, model, options, split=split, trust=trust)
        return print_json(guess) if json else views.estimate(guess)
    with running():
        result = api.evaluate(
            harness, tasks, model, options, split=split, online=online, trust=trust
        )
    print_json(result) if json else views.evaluation(result)
    return exit_for(result.stop_reason)


@app.command(cls=Configured)
@with_options
def search(
    harness: Harness,
    tasks: Tasks,
    model: Model,
    proposer: Annotated[str, typer.Option(help="A model, command:SHELL_LINE, manual or knobs.")],
    *,
    options: Options,
    name: Annotated[str | None, typer.Option(help="Candidates are tagged mh/NAME/N.")] = None,
    iterations: Annotated[int, typer.Option(help="Proposals to ask for.")] = ITERATIONS,
    guidance: Annotated[str, typer.Option(help="Your own words for the proposer.")] = "",
    repository: Annotated[Path | None, typer.Option(help="Commit here, not in this one.")] = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Search for a better harness, each candidate a git commit."""
    from metaharness import api
    from metaharness.cli import views
    from metaharness.cli.output import print_json

    arguments = harness, tasks, model, proposer, options
    if dry_run:
        with running():
            guess = api.estimate_search(*arguments, iterations=iterations)
        return print_json(guess) if json else views.estimate(guess)
    with running():
        result = api.search(
            *arguments, name=name, iterations=iterations, guidance=guidance, repository=repository
        )
    if json:
        print_json(result)
    else:
        views.log(api.log(result.run_dir))
        views.next_steps(result)
    return exit_for(result.stop_reason)
