"""Task sets and their environments, which alone decide success."""

from pathlib import Path

from metaharness.errors import InputError, nearest
from metaharness.types import TaskSet

KINDS = ("alfworld", "household", "classify", "migration", "python")


def load_tasks(name: str, engine: str = "direct") -> TaskSet:
    """The task set that `--tasks` names."""
    kind, _, argument = name.partition(":")
    if kind not in KINDS:
        hint = f"For a file of labelled texts, say classify:{name}." if Path(name).exists() else ""
        raise InputError(f"Unknown kind of tasks {kind!r}. {hint or nearest(kind, KINDS)}")
    if engine != "direct" and kind not in ("alfworld", "household"):
        raise InputError("--engine applies only to alfworld and household tasks.")
    if kind == "alfworld":
        from metaharness.environments import alfworld

        return alfworld.load(Path(argument).expanduser() if argument else None, engine)
    if kind == "household":
        from metaharness.environments import household

        if argument:
            raise InputError("household games are generated, and take no path.")
        return household.load(engine)
    if kind == "migration":
        from metaharness.environments import migration

        return migration.load(argument)
    if kind == "python":
        from metaharness.environments import python

        return python.load(argument)
    from metaharness.environments import classify

    if not argument:
        raise InputError("Name the labelled texts: classify:FOLDER or classify:FILE.jsonl.")
    return classify.load(Path(argument).expanduser())
