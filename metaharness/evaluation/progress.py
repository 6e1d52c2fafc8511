"""A progress bar on standard error, with the score and the spend so far."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from metaharness.calls.ledger import Ledger
from metaharness.types import Outcome


class Bar:
    def __init__(self, progress: Progress, title: str, total: int, ledger: Ledger) -> None:
        self._progress, self._ledger = progress, ledger
        self._task = progress.add_task(title, total=total, status="")
        self._points = 0.0
        self._scored = self._errored = 0

    def advance(self, outcome: Outcome) -> None:
        self._points += outcome.score or 0
        self._scored += outcome.score is not None
        self._errored += outcome.score is None
        spent = self._ledger.confirmed
        status = [
            f"score {self._points / self._scored:.0%}" if self._scored else "",
            f"{self._errored} errored" if self._errored else "",
            f"${spent.usd:.2f}" if spent.usd else f"{spent.tokens:,.0f} tokens",
        ]
        self._progress.update(self._task, advance=1, status=", ".join(filter(None, status)))


@contextmanager
def progress_bar(title: str, total: int, ledger: Ledger) -> Iterator[Bar]:
    """Shown only on a terminal, and only with a title."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (title and console.is_terminal),
    ) as progress:
        yield Bar(progress, title, total, ledger)
