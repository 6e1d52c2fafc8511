"""The commands that read results, and hand them on to people and to other tools."""

from pathlib import Path
from typing import Annotated

import typer

from metaharness.cli.command import Json, api, output, search_views, show, views

app = typer.Typer()

NAMES = "SEARCH/N, a search (its best candidate) or an evaluation's folder."
Name = Annotated[str, typer.Argument(help=NAMES)]
Task = Annotated[str | None, typer.Option(help="Read the episode of this task.")]
Runs = Annotated[str, typer.Argument(help="A run's folder, or a folder of runs.")]


@app.command()
def log(
    search: Annotated[str | None, typer.Argument(help="A search's name or folder.")] = None,
    json: Json = False,
) -> None:
    """List a search's candidates, with its verdict."""
    show(api.log(search), json, search_views.log)


@app.command("show")
def show_one(
    name: Annotated[str, typer.Argument(help=f"A trace file, {NAMES}")],
    task: Task = None,
    prompts: Annotated[bool, typer.Option("--prompts", help="Add a trace's prompts.")] = False,
    json: Json = False,
) -> None:
    """Show a candidate, an evaluation or a trace."""
    from metaharness.report.reading import trace_of
    from metaharness.report.runs import open_trace
    from metaharness.traces.transcript import transcript

    if task or name.endswith(".jsonl"):
        trace = open_trace(trace_of(name, task) if task else Path(name))
        calls = range(len(trace.events) * prompts)
        output.print_json(trace) if json else output.say(transcript(trace, calls))
    else:
        show(api.show(name), json, views.shown)


@app.command()
def diff(
    first: Name,
    second: Annotated[
        str | None, typer.Argument(help="Without it: FIRST's parent, or baseline.")
    ] = None,
    task: Task = None,
    json: Json = False,
) -> None:
    """Show a change of text with its change of score and cost."""
    from metaharness.report.reading import trace_of
    from metaharness.report.runs import open_trace
    from metaharness.traces.transcript import parting

    found = api.diff(first, second)
    if task:
        names = found.before.name, found.after.name
        a, b = (open_trace(trace_of(name, task)) for name in names)
        output.print_json([a, b]) if json else output.say(parting(a, b, names))
    else:
        show(found, json, views.diff)


@app.command()
def compare(names: Annotated[list[str], typer.Argument(help=NAMES)], json: Json = False) -> None:
    """Set evaluations or candidates side by side."""
    show(api.compare(names), json, views.rows)


@app.command()
def promote(
    name: Name,
    to: Annotated[
        Path | None, typer.Option(help="The folder that gets the harness and its memory.")
    ] = None,
    branch: Annotated[
        str | None, typer.Option(help="Make it a commit on this new branch, and touch no file.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the folder's files, and merge nothing.")
    ] = False,
    json: Json = False,
) -> None:
    """Merge a candidate and its memory into a folder, or commit it to a new branch."""
    done = api.promote(name, to, branch=branch, force=force)
    said = f"The harness of {done.name} is now in {done.folder}."
    if done.branch:
        said = f"The change of {done.name} is on the branch {done.branch}, as {done.commit[:7]}."
    show(done, json, lambda _: output.say(said))


@app.command()
def view(
    runs: Runs = "traces",
    port: Annotated[int | None, typer.Option(help="By default 7575, or any that is free.")] = None,
    browser: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
) -> None:
    """Show searches, traces and training in a local web page, live."""
    api.view(runs, port=port, browser=browser)


@app.command()
def report(
    runs: Runs,
    out: Annotated[
        Path, typer.Option(help="FILE.html (the views), FILE.md (a summary) or FILE.csv (a grid).")
    ],
    traces: Annotated[int, typer.Option(help="The most traces, flipped tasks first.")] = 200,
    test_traces: Annotated[
        bool, typer.Option("--test-traces", help="Add those of test: a logged look.")
    ] = False,
    json: Json = False,
) -> None:
    """Write the views as one file to send, or a summary for a pull request."""
    done = api.report(runs, out, traces=traces, test_traces=test_traces)
    counts = f" Traces in it: {done.traces:,}. Left out: {done.traces_left_out:,}."
    said = f"Wrote {done.out}.{'' if out.suffix.lower() in ('.md', '.csv') else counts}"
    show(done, json, lambda _: output.say(said))


@app.command()
def export(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="FILE.csv, FILE.parquet, or a folder for atif.")],
    format: Annotated[str | None, typer.Option(help="csv, parquet or atif.")] = None,
    split: Annotated[str | None, typer.Option(help="Only these. Test's are a logged look.")] = None,
    json: Json = False,
) -> None:
    """Write episodes as a table, or traces in Harbor's trajectory format."""
    done = api.export(runs, out, format=format, split=split)
    show(done, json, lambda _: output.say(f"Wrote {done.out}. Episodes: {done.episodes:,}."))
