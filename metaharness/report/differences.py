"""What two results differ in besides the harness, so that no gain gets the wrong cause."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from metaharness.agent.memory import EXAMPLES
from metaharness.core.errors import InputError
from metaharness.core.options import Reading, flag
from metaharness.core.paths import portable
from metaharness.core.types import Files, Spec
from metaharness.harness.repository import project_root
from metaharness.run.folder import Manifest, run_holding
from metaharness.run.snapshots import FILE as LEARNED
from metaharness.search.history import Entry
from metaharness.traces.reader import read_start

OPTIONS = *Reading.__dataclass_fields__, "repeats", "seed", "learn", "online"
LIMITS = {
    "turns": "The turn limit",
    "calls_per_turn": flag("max_calls_per_turn"),
    "seconds": flag("max_seconds"),
    "tokens": flag("max_episode_tokens"),
    "usd": flag("max_episode_usd"),
    "free_meta": flag("free_meta"),
}
MODEL, TASKS = "The model", "The task set"


def differences(first: Entry, second: Entry) -> list[str]:
    """A sentence for each. The two sides stand in the order that they were given."""
    if first.search and second.search and first.search.name == second.search.name:
        return []
    ours, theirs = _facts(first), _facts(second)
    said = [*_shared_tasks(first, second)]
    for title in (title for title in ours if title in theirs):
        said += (_unlike_tasks if title == TASKS else _unlike)(title, ours[title], theirs[title])
    with suppress(InputError):  # a colleague's clone may have the tags without the memory
        if _learned(first) != _learned(second):
            said.append("The memory differs: they had learned different things.")
    return said


def _learned(entry: Entry) -> Files:
    """Stored examples follow from the tasks and the harness."""
    return {name: data for name, data in entry.memory.items() if name not in (EXAMPLES, LEARNED)}


def _shared_tasks(first: Entry, second: Entry) -> Iterator[str]:
    ours, theirs = (set(e.measurement.by_id if e.measurement else ()) for e in (first, second))
    if not ours & theirs:
        yield "They have no scored task in common, so their scores cannot be compared."
    elif ours != theirs:
        yield (
            f"They share {len(ours & theirs):,} tasks, of {len(ours):,} and {len(theirs):,}. "
            "Each score is on its own tasks, and the gain on those that they share."
        )


def _unlike_tasks(title: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterator[str]:
    """Their content decides, whatever they are called."""
    if ours["content"] == theirs["content"]:
        return
    if ours["name"] == theirs["name"]:
        yield "The tasks have the same name, but their content or their grading differs."
    else:
        yield from _unlike(title, ours["name"], theirs["name"])


def _unlike(title: str, ours: Any, theirs: Any) -> Iterator[str]:
    """A mapping is a thing with a `name`, whose details matter only if the names are the same."""
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        if ours != theirs:
            yield f"{title} differs: {_shown(ours)}, against {_shown(theirs)}."
    elif ours["name"] != theirs["name"]:
        yield from _unlike(title, ours["name"], theirs["name"])
    elif ours.keys() != {"name"} != theirs.keys():  # tags hold a model's name alone
        for key in sorted({*ours, *theirs}):
            yield from _unlike(f"{title}'s {key}", ours.get(key), theirs.get(key))


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, "", []):
        return "none"
    text = " ".join((", ".join(map(str, value)) if isinstance(value, list) else str(value)).split())
    return text if len(text) <= 100 else f"{text[:100]}…"


def _facts(entry: Entry) -> dict[str, Any]:
    """By title. What cannot be known, as when only tags are here, is left out."""
    facts: dict[str, Any] = {}
    if found := entry.search and entry.search.conditions:
        names = [found.models["policy"], *found.also_models]
        facts[TASKS] = {"name": found.tasks, "content": found.fingerprint}
        facts |= {MODEL: {"name": ", ".join(names)}, flag("seed"): found.seed}
    if run := entry.folder and run_holding(entry.folder):
        facts |= _of_run(run[1], _spec(entry.folder))
    if entry.measurement:
        roles = entry.measurement.roles.items()
        facts["The simulated user or judge"] = [f"{role}={use.model}" for role, use in roles]
    return facts


def _of_run(manifest: Manifest, spec: Spec | None) -> dict[str, Any]:
    settings, facts = manifest.settings, dict[str, Any]()
    if "tasks" in settings:
        name, content = settings["tasks"]
        name = manifest.given.tasks if manifest.given else name
        facts[TASKS] = {"name": portable(name, project_root()), "content": content}
    # A `rescore` names no model, and its traces do.
    if policy := settings.get("model") or (spec and spec.models["policy"]):
        facts[MODEL] = _model(policy, *settings.get("also_model", ()))
    if spec:
        facts |= {title: getattr(spec.limits, name) for name, title in LIMITS.items()}
    if settings.get("learn") or settings.get("online"):
        facts["The consolidator"] = _model(settings["role"]["consolidator"])
    return facts | {flag(name): settings[name] for name in OPTIONS if name in settings}


def _model(first: Mapping[str, Any], *others: Mapping[str, Any]) -> dict[str, Any]:
    names = (portable(each["model"], project_root()) for each in (first, *others))
    return {key: first[key] for key in first.keys() - {"model"}} | {"name": ", ".join(names)}


def _spec(folder: Path) -> Spec | None:
    for path in folder.glob("episodes/*/*.jsonl"):
        if spec := read_start(path).spec:
            return spec
    return None
