"""The `train` commands as typed functions. `changes` are a recipe's `KEY=VALUE` overrides."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from metaharness.core.interface import Files, InputError, check_all, digest, log
from metaharness.harness import load_harness, named, tree_hash, with_memory, write_folder
from metaharness.run import RUNS, Estimate, claim, is_former
from metaharness.search.history import load_entry
from metaharness_rl import DEFAULT_RECIPE, disk, plan, stages
from metaharness_rl.advantages import Advantage, episode_advantage, step_advantage, with_advantage
from metaharness_rl.collect import Collected, collect, collect_runs, estimate_collect
from metaharness_rl.comparison import StudyResult
from metaharness_rl.nodes import led_by_the_first, spread
from metaharness_rl.recipe import RecipeRow, load_recipe
from metaharness_rl.results import Trained
from metaharness_rl.reward_terms import Rewards, RewardTerm, rows_with_terms, with_terms
from metaharness_rl.study import Study

__all__ = [
    "Advantage",
    "Collected",
    "RewardTerm",
    "StudyResult",
    "Trained",
    "collect",
    "collect_runs",
    "episode_advantage",
    "estimate_collect",
    "estimate_study",
    "grpo",
    "sft",
    "step_advantage",
    "study",
]


@led_by_the_first
def sft(
    data: Path,
    recipe: str = DEFAULT_RECIPE,
    *,
    changes: Sequence[str] = (),
    out: Path | None = None,
) -> Trained:
    """Fine-tune on what `collect` wrote, or on one file. The same arguments resume the run."""
    return stages.run_sft(data, spread(load_recipe(recipe, changes)), out)


@led_by_the_first
def grpo(
    recipe: str = DEFAULT_RECIPE,
    *,
    changes: Sequence[str] = (),
    rewards: Rewards | None = None,
    advantage: Advantage | str | None = None,
    memory: Path | None = None,
    out: Path | None = None,
) -> Trained:
    """Train on rollouts of the recipe's harness and tasks. The same arguments resume the run."""
    settings = with_terms(spread(load_recipe(recipe, changes)), rewards)
    return stages.run_grpo(with_advantage(settings, advantage), out, memory)


@led_by_the_first
def study(
    recipe: str = DEFAULT_RECIPE,
    *,
    changes: Sequence[str] = (),
    rewards: Rewards | None = None,
    advantage: Advantage | str | None = None,
    from_search: str | None = None,
    split: str = "test",
    out: Path | None = None,
) -> StudyResult:
    """Train and compare the recipe's rows. The same arguments resume the study."""
    winner, whole = _winner(from_search), load_recipe(recipe, changes)
    with TemporaryDirectory() as scratch:
        rows = _rows(recipe, changes, winner, Path(scratch))
        rewarded = _with_functions(rows, rewards, advantage)
        plan.check(rewarded, split)
        plan.check_machine(rows)
    searched = winner and tree_hash(winner)
    apart = whole.model, whole.tasks, whole.harness, whole.teacher.model, searched
    folder = Path(out or RUNS / f"study-{Path(recipe).stem}-{digest(apart)[:8]}")
    trainee = stages.trainee_of(stages.located(whole), whole.tasks)
    with claim(folder, "train study", {"from_search": searched}, trainee):
        rows = _rows(recipe, changes, winner, folder)
        rows = {key: replace(rewarded[key], harness=row.harness) for key, row in rows.items()}
        disk.require(plan.disk_needed(rows, folder), disk.free_in(folder), folder)
        return Study(rows, split, folder, whole.budget_usd).run()


def estimate_study(
    recipe: str = DEFAULT_RECIPE,
    *,
    changes: Sequence[str] = (),
    rewards: Rewards | None = None,
    advantage: Advantage | str | None = None,
    from_search: str | None = None,
    split: str = "test",
) -> Estimate:
    """Check a study and guess its cost, even on a machine that cannot run it. Nothing is spent."""
    guess, rows = check_study(recipe, changes, rewards, advantage, from_search, split)
    try:
        plan.check_machine(rows)
    except InputError as error:
        log.warning(f"The study could not start here. {error}")
    return guess


def check_study(
    recipe: str,
    changes: Sequence[str],
    rewards: Rewards | None = None,
    advantage: Advantage | str | None = None,
    from_search: str | None = None,
    split: str = "test",
) -> tuple[Estimate, dict[str, RecipeRow]]:
    """All but the machine."""
    with TemporaryDirectory() as scratch:
        rows = _rows(recipe, changes, _winner(from_search), Path(scratch))
        return plan.check(_with_functions(rows, rewards, advantage), split), rows


def _with_functions(
    rows: dict[str, RecipeRow], rewards: Rewards | None, advantage: Advantage | str | None
) -> dict[str, RecipeRow]:
    """A row that names its advantage keeps it."""
    return {
        key: with_advantage(row, None if row.grpo.advantage else advantage)
        if row.train == "grpo"
        else row
        for key, row in rows_with_terms(rows, rewards).items()
    }


def _winner(search: str | None) -> Files | None:
    entry = load_entry(search) if search else None
    return with_memory(entry.harness, entry.memory) if entry else None


def _rows(
    recipe: str, changes: Sequence[str], winner: Files | None, folder: Path
) -> dict[str, RecipeRow]:
    """A search's winner becomes the harness of every row that names none."""
    if winner:
        write_folder(folder / "searched", winner)
        changes = [*changes, f"harness={json.dumps(str(folder / 'searched'), ensure_ascii=False)}"]
    rows = load_recipe(recipe, changes).rows
    chosen = {key: spread(row) for key, row in rows.items() if winner or not row.searched}
    chosen = _as_begun(chosen, folder)
    return {key: _adjusted(row, folder / "harnesses") for key, row in chosen.items()}


def _as_begun(rows: dict[str, RecipeRow], folder: Path) -> dict[str, RecipeRow]:
    """A study keeps the edition of the shipped harnesses that it began with, in every row."""
    if not is_former(folder):
        return rows
    formers = {key: load_harness(row.harness)[0].former for key, row in rows.items()}
    return rows | {key: replace(rows[key], harness=f.name) for key, f in formers.items() if f}


def _adjusted(row: RecipeRow, folder: Path) -> RecipeRow:
    if not row.adjust:
        return row
    harness, memory = load_harness(row.harness)
    for table, values in row.adjust.items():
        for key, value in values.items():
            harness = harness.with_setting(f"{table}.{key}", value)
    with named(f"{row.harness}, as a row adjusts it"):
        harness.blueprint  # noqa: B018  # raises if a setting is wrong
    files = with_memory(harness.files, memory.files)
    write_folder(own := folder / tree_hash(files)[:8], files)
    return replace(row, harness=str(own))


check_all(globals())
