"""Where things lie in a run's folder. docs/formats.md says what each file holds."""

import re
from pathlib import Path

from metaharness.core.storage import file_name
from metaharness.core.types import Task

RUNS = Path("traces")  # where a run goes, unless --out says otherwise
DEMO_RUN = "run"  # in a demo's folder, beside its tasks and its repository

MANIFEST, LOCK, RESULT, SPEND = "run.json", ".lock", "result.json", "spend.jsonl"
METRICS = "metrics.jsonl"
SIDES = "before", "after"  # of a trial
COLUMNS = "cells"  # in a grid or a transfer, a run for each model and task set
RIVAL = "rival"  # in an earlier winner's folder, the baseline's test episodes beside it
SUPERSEDED = "superseded"
TIMES = "times"  # in an arm's folder, beside its episodes

# An arm's folder holds the traces of one harness. The arms of a command that evaluates:
ARMS = ".", "arms/*", "candidates/*", *SIDES, "hunks/*"
# With those of its columns and of training, which are read back but never graded again:
ALL_ARMS = (
    *ARMS,
    *(f"{COLUMNS}/*/*", f"{COLUMNS}/*/arms/*"),
    *("updates/*", "updates/*/chains/*", "updates/*/chains/*/*"),
)
INNER_RUNS = "teacher", "teachers/*", "rows/*", "evaluations/*/*"


def trace_path(arm: Path, task: Task, repeat: int) -> Path:
    """A task's name leads, unless an earlier release has written the trace without it."""
    path = arm / "episodes" / task.split / episode_file(task, repeat)
    if not task.name or path.exists():
        return path
    return path.with_name(f"{name_in_file(task.name)}.{path.name}")


def name_in_file(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]+", "_", name)[:80]


def episode_file(task: Task, repeat: int) -> str:
    return f"{file_name(task.id)}.{repeat}.jsonl"


def times_path(trace: Path) -> Path:
    return trace.parents[2] / TIMES / trace.parent.name / trace.name


def snapshot_folder(run: Path, hash: str) -> Path:
    return run / "memory" / hash


def candidate_folder(run: Path, number: int) -> Path:
    return run / "candidates" / str(number)


def ledger_path(run: Path, process: str = "") -> Path:
    """Each process of a training run has a ledger of its own."""
    return run / "processes" / process / SPEND if process else run / SPEND


def ledgers_in(run: Path) -> list[Path]:
    """With those of the runs inside it."""
    runs = run, *inner_runs(run)
    return [path for each in runs for path in (each / SPEND, *each.glob(f"processes/*/{SPEND}"))]


def with_result(run: Path) -> Path:
    """A column has no result of its own, so it stands for its grid or its transfer."""
    is_column = run.parent.name == COLUMNS and (run.parents[1] / MANIFEST).is_file()
    return run.parents[1] if is_column else run


def inner_runs(run: Path) -> list[Path]:
    return [path.parent for inner in INNER_RUNS for path in sorted(run.glob(f"{inner}/{MANIFEST}"))]


def arms_in(run: Path) -> list[Path]:
    """The folders of a run that hold episodes, with numbers in their order."""
    found = (path.parent for pattern in ALL_ARMS for path in run.glob(f"{pattern}/episodes"))
    own = (path for path in found if (path / "episodes").resolve().is_relative_to(run.resolve()))
    return sorted(own, key=lambda path: [part.zfill(9) for part in path.parts])
