"""Plays many episodes at once. One that is already scored on disk is not played again."""

import asyncio
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import TypeVar

from metaharness.calls.caller import Caller
from metaharness.episode import run_episode
from metaharness.errors import MachineError, Unavailable
from metaharness.evaluation.bench import Bench
from metaharness.evaluation.folder import Run
from metaharness.evaluation.measurement import Episode, trace_path
from metaharness.evaluation.progress import Bar
from metaharness.harness.sources import Harness, Tree
from metaharness.storage import Log, digest, file_name
from metaharness.traces.events import End, Start
from metaharness.traces.reader import read_outcome
from metaharness.traces.writer import TraceWriter, new_log
from metaharness.types import Outcome, Spec, Task

T = TypeVar("T")

MACHINE_ATTEMPTS = 2
CLUSTER_ATTEMPTS = 4  # the worker that takes over from a lost one may be on the same lost node
OUTAGE = 24  # after this many provider failures in a row, start no more episodes


async def play(
    run: Run,
    harness: Harness,
    memory: Tree,
    episodes: Sequence[Episode],
    folder: Path,
    bar: Bar,
    learning: bool = False,
) -> None:
    """Write each episode's trace under `folder`.

    What stops the run, such as the budget, is raised once the episodes in flight have ended, so
    that no reply is thrown away.
    """
    pending = iter(episodes)
    halts: list[Exception] = []
    failures = 0

    async def work() -> None:
        nonlocal failures
        while not halts and (episode := next(pending, None)):
            try:
                own = run.playing(*episode)
                outcome = await _play_one(own, harness, memory, *episode, folder, learning)
            except Exception as error:
                halts.append(error)
                return
            failures = failures + 1 if outcome.owner == "provider" else 0
            if failures >= OUTAGE:
                halts.append(Unavailable(f"The provider keeps failing: {outcome.detail}"))
            bar.advance(outcome)

    with run.ledger.log.held_open():
        async with asyncio.TaskGroup() as group:
            for _ in range(min(run.bench.options.concurrency, len(episodes))):
                group.create_task(work())
                await asyncio.sleep(0)  # or no call leaves until all have opened their tasks
    if halts:
        raise halts[0]


async def together(work: Sequence[Awaitable[T]]) -> list[T]:
    """A failure is raised only once the rest has ended, so that no reply is thrown away."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def _play_one(
    run: Run, harness: Harness, memory: Tree, task: Task, repeat: int, folder: Path, learning: bool
) -> Outcome:
    path, bench = trace_path(folder, task, repeat), run.bench
    if (outcome := read_outcome(path)) and outcome.score is not None:
        return outcome
    seed = int(digest(bench.options.seed, task.id, repeat)[:7], 16)
    spec = Spec(
        harness.hash, memory.hash, task, repeat, seed, bench.players, bench.limits, learning
    )
    # Candidates share their replies, but for the verdict: each plays `test` afresh.
    shared = folder if task.split == "test" else run.folder
    replies = shared / "replies" / f"{file_name(task.id)}.{repeat}.jsonl"
    for _ in range(CLUSTER_ATTEMPTS if bench.cluster else MACHINE_ATTEMPTS):
        caller, log = Caller(run.gateway, spec.models, replies, seed), new_log(path)
        try:
            with caller.log.held_open(), log.held_open():
                outcome = await _attempt(bench, spec, harness, memory, caller, log)
        except MachineError as error:  # the environment did not open or close, or its node is lost
            if not (outcome := read_outcome(path)):
                outcome, trace = Outcome("errored", None, "machine", str(error)), TraceWriter(path)
                trace.write(Start(spec))
                trace.write(End(outcome))
        if outcome.owner != "machine":
            break
    assert outcome
    return outcome


async def _attempt(
    bench: Bench, spec: Spec, harness: Harness, memory: Tree, caller: Caller, log: Log
) -> Outcome:
    if bench.cluster:
        return await bench.cluster.play(
            spec, (harness, memory), bench.sandboxes(harness), caller, log
        )
    async with bench.task_set.open(spec.task) as environment:
        files, runner = (harness.files, memory.files), bench.runner(harness)
        trace = TraceWriter(log)
        return await run_episode(spec, *files, bench.task_set, environment, runner, caller, trace)
