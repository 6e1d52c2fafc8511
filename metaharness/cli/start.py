"""The commands for getting started: `demo`, `init`, `doctor`, `fetch` and `play`."""

import sys
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from metaharness.cli.command import (
    Json,
    Tasks,
    api,
    output,
    running,
    search_views,
    spend,
    with_options,
)
from metaharness.core.errors import InputError
from metaharness.core.options import Reading

app = typer.Typer()


@app.command()
def demo(
    proposer: Annotated[str, typer.Option(help="Put a model in the proposer's seat.")] = "knobs",
    budget_usd: Annotated[float | None, typer.Option(help="A cap for that model.")] = None,
    out: Annotated[Path | None, typer.Option(help="The demo's folder.")] = None,
    json: Json = False,
) -> None:
    """Run a real search with a small local model and no key."""
    spend(lambda: api.demo(proposer, budget_usd=budget_usd, out=out), json, search_views.demo)
    if proposer == "knobs" and not json:
        output.say("  metaharness demo --proposer MODEL   # a model in place of `knobs`")


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="A new folder for the harness.")] = Path("harness"),
    start: Annotated[str, typer.Option("--from", help="The harness to copy.")] = "react",
    json: Json = False,
) -> None:
    """Write an editable harness, and a metaharness.toml."""
    made = api.init(folder, start)
    if json:
        output.print_json({"made": made})
    else:
        output.say(f"Wrote {' and '.join(map(str, made))}.")
        output.say(f"Next: metaharness eval {folder} --tasks TASKS --model MODEL --limit 5")


@app.command()
def doctor(
    recipe: Annotated[
        str | None, typer.Option(help="Also check a training recipe: memory, disk and hours.")
    ] = None,
    model: Annotated[str, typer.Option(help="Also check that this model is not retired.")] = "",
    json: Json = False,
) -> None:
    """Check what this machine can run."""
    checks = api.doctor(recipe, model)
    rows = ((check.name, "yes" if check.ok else "no", check.detail) for check in checks)
    output.print_json({"checks": checks}) if json else output.print_table(["", "ready", ""], rows)
    if not (json or recipe):
        output.say("You need git, your model's key, and for a harness's code the sandbox.", "dim")
        output.say("The other rows matter only if you use what they name.", "dim")
    if failed := [check.name for check in checks if check.needed and not check.ok]:
        typer.echo(f"The recipe cannot run here. See: {', '.join(failed)}.", err=True)
        raise typer.Exit(1)


@app.command()
def fetch(
    what: Annotated[str, typer.Argument(help="alfworld")],
    to: Annotated[Path | None, typer.Option(help="By default, ALFWORLD_DATA or the cache.")] = None,
    url: Annotated[str | None, typer.Option(help="A mirror of the official archive.")] = None,
    json: Json = False,
) -> None:
    """Download the official ALFWorld games."""
    if what != "alfworld":
        raise InputError(f"There is no {what!r} to fetch. Choose from: alfworld.")
    folder = api.fetch(to, url) if url else api.fetch(to)
    output.print_json({"folder": folder}) if json else output.say(f"The games are in {folder}.")


@app.command()
@with_options
def play(
    tasks: Tasks,
    reading: Reading,
    task: Annotated[str | None, typer.Option(help="A task's id. By default, a seeded one.")] = None,
    split: Annotated[str | None, typer.Option(help="The split to draw from (train).")] = None,
    seed: Annotated[int, typer.Option(help="Draws another task.")] = 0,
    json: Json = False,
) -> None:
    """Play a task yourself, one action a line."""
    actions = (line.rstrip("\r\n") for line in sys.stdin)
    turns = api.play(tasks, actions, reading, task=task, split=split, seed=seed)
    while True:
        with running():
            turn = next(turns, None)
        if turn is None:
            return
        if json:
            output.print_json(turn)
        elif turn.done:
            output.say(f"{turn.observation}\n{'Won' if turn.won else 'Not won'}.".strip(), "bold")
            output.say(f"Score: {turn.score:.3g}. {turn.feedback}".strip())
        else:
            output.say(f"{turn.instructions}\n\n{turn.observation}".strip())
            for tool in turn.tools:
                output.say(f"{tool.name} {dumps(tool.parameters)}\n  {tool.description}", "dim")
            output.say("; ".join(turn.admissible), "dim")
