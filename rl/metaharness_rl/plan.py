"""What each row of a study needs, all checked before anything is spent."""

import asyncio
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from metaharness.errors import InputError, nearest
from metaharness.evaluation.evaluate import estimate_eval
from metaharness.evaluation.rehearsal import ASSUMPTIONS, Estimate
from metaharness.harness.sources import load_harness
from metaharness.models import ModelTable
from metaharness.models.local.model import TEMPLATE_OPTIONS
from metaharness.options import Options
from metaharness_rl import preflight, stages
from metaharness_rl.recipe import Row


def order(rows: dict[str, Row]) -> list[str]:
    """The rows as they are listed, but each after those that it needs."""
    needs = {key: [name for name in (r.start, r.memory_of) if name] for key, r in rows.items()}
    trained = [key for key, row in rows.items() if row.train]
    for key, names in needs.items():
        for name in set(names) - set(trained):
            raise InputError(
                f"rows.{key}: {name!r} is no row that trains. {nearest(name, trained)}"
            )
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise InputError(f"These rows need each other: {', '.join(error.args[1][1:])}.") from None


def lessons(row: Row) -> Any:
    """All that an SFT row's data depends on."""
    return row.train, row.harness, row.tasks, row.teacher, row.seed, row.role


def teacher_options(row: Row) -> Options:
    teacher = row.teacher
    own = {name: getattr(teacher, name) for name in ("repeats", "max_turns", "learn_batch")}
    return row.options(train_size=teacher.tasks, concurrency=teacher.concurrency, **own)


def evaluation_options(row: Row) -> Options:
    wanted = row.evaluation
    concurrency = row.teacher.concurrency if row.frozen else row.machine.concurrency
    return row.options(limit=wanted.limit, repeats=wanted.repeats, concurrency=concurrency)


def evaluated_model(row: Row) -> str | ModelTable:
    """A frozen model keeps its own settings: many hosted ones refuse a temperature."""
    if row.frozen:
        return row.frozen
    prefix = "local" if preflight.ready(row, "eval").machine.sampler == "transformers" else "vllm"
    return ModelTable(
        f"{prefix}/{stages.located(row).model}",
        max_tokens=row.max_reply_tokens,
        temperature=row.evaluation.temperature,
        top_p=row.evaluation.top_p,
        extra={TEMPLATE_OPTIONS: row.template} if row.template else {},
    )


def check(rows: dict[str, Row], split: str) -> Estimate:
    """Rehearse every stage. The estimate is of the teacher and the frozen models."""
    if not rows:
        raise InputError("The recipe has no [rows.NAME] table.")
    order(rows)
    guesses: dict[str, Estimate] = {}
    for key, row in rows.items():
        try:
            guesses |= _check_row(key, row, split, any(r.train == "sft" for r in rows.values()))
        except InputError as error:
            raise InputError(f"rows.{key}: {error}") from None
    paid = guesses.values()
    dollars = [guess.cost_usd for guess in paid if guess.cost_usd is not None]
    return Estimate(
        sum(guess.episodes for guess in paid),
        sum(guess.model_calls for guess in paid),
        sum(guess.tokens for guess in paid),
        sum(dollars) if len(dollars) == len(paid) else None,
        f"{ASSUMPTIONS} It counts the teacher and the frozen rows, not the model in training.",
    )


def _check_row(key: str, row: Row, split: str, has_data: bool) -> dict[str, Estimate]:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", key):
        raise InputError("Name a row in lower-case letters, digits and hyphens.")
    if row.frozen and (row.train or row.start):
        raise InputError("A frozen model is not trained. Remove `frozen`, or `train` and `start`.")
    if row.train == "sft" and row.memory_of:
        raise InputError("An SFT row has its teacher's bank. Remove `memory_of`.")
    if row.model == stages.SCRATCH and not (has_data or row.frozen):
        raise InputError("A model from scratch takes its words from SFT data, and no row has any.")
    if row.train:
        preflight.ready(stages.located(row), row.train)
    model, options = evaluated_model(row), evaluation_options(row)
    guess = estimate_eval(row.harness, row.tasks, model, options, split=split, trust=row.trust)
    if row.train == "grpo":
        harness, memory = load_harness(row.harness)
        asyncio.run(stages.check_episodes(stages.with_consolidator(row, harness), harness, memory))
    if row.train != "sft":
        return {key: guess} if row.frozen else {}
    if not row.teacher.model:
        raise InputError("SFT needs a teacher. Give --teacher MODEL, or set teacher.model.")
    arguments = row.harness, row.tasks, row.teacher.model, teacher_options(row)
    return {repr(lessons(row)): estimate_eval(*arguments, split="train", trust=row.trust)}
