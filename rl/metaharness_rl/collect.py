"""`train collect`: the turns of winning train episodes, as SFT data."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import msgspec

from metaharness import storage
from metaharness.environments.overlap import original
from metaharness.errors import InputError
from metaharness.evaluation.evaluate import evaluate
from metaharness.evaluation.folder import RUNS, claim
from metaharness.evaluation.splits import draw, split_by_hash
from metaharness.evaluation.stopping import StopReason
from metaharness.harness.sources import with_memory
from metaharness.harness.trees import write_folder
from metaharness.models.hosted.chat import function
from metaharness.models.local.conversation import as_chat
from metaharness.options import Options
from metaharness.report.history import Entry, load_entry
from metaharness.traces.events import Acted, Answered
from metaharness.traces.reader import Trace, read_trace
from metaharness_rl.data import CARD, TRAIN, VALIDATION, Example, Turn

log = logging.getLogger("metaharness")

TEACHER = "teacher"


class Collected(msgspec.Struct, frozen=True, kw_only=True):
    run_dir: str
    episodes: int
    wins: int
    train_rows: int
    validation_rows: int
    left_out: dict[str, int]  # episodes and replies, by the reason
    cost_usd: float | None = 0.0
    stop_reason: StopReason = "complete"
    stop_detail: str = ""


def collect(
    harness: str,
    tasks: str,
    model: str,
    options: Options = Options(),
    *,
    online: bool = False,
    trust: bool = False,
    min_score: float = 1.0,
    validation: float = 0.1,
) -> Collected:
    """Have a teacher play train tasks, and keep its wins. The same arguments resume the run."""
    _check(min_score, validation)
    key = storage.digest(harness, tasks, model, options.fixed(), online)
    out = Path(options.out or RUNS / f"collect-{key[:8]}")
    with claim(out, "train collect", {}):
        inner = dataclasses.replace(options, out=out / TEACHER)
        played = evaluate(harness, tasks, model, inner, split="train", online=online, trust=trust)
        ending = {
            name: getattr(played, name) for name in ("cost_usd", "stop_reason", "stop_detail")
        }
        return _export([load_entry(played.run_dir)], out, min_score, validation, ending)


def collect_runs(
    runs: Sequence[str], out: Path | None = None, *, min_score: float = 1.0, validation: float = 0.1
) -> Collected:
    """Keep the wins of evaluations on train, or of a search's candidates. Nothing is spent."""
    _check(min_score, validation)
    names = (str(own) if (own := Path(run, TEACHER)).is_dir() else run for run in runs)
    entries = list({entry.name: entry for entry in map(load_entry, names)}.values())
    if not entries:
        raise InputError("Name a run to collect from.")
    for entry in entries:
        if entry.folder is None:
            raise InputError(f"The traces of {entry.name} are not on this machine.")
        if entry.candidate and not any(entry.folder.glob("episodes/train/*")):
            raise InputError(
                f"{entry.name} played no train task. Give its tag as HARNESS, with a teacher."
            )
    if any(entry.harness != entries[0].harness for entry in entries):
        log.warning(f"These runs have several harnesses. The data names {entries[0].name}'s.")
    out = Path(out or RUNS / f"collect-{storage.digest(runs)[:8]}")
    with claim(out, "train collect --from-run", {}):
        return _export(entries, out, min_score, validation, {})


def _check(min_score: float, validation: float) -> None:
    if not (0 < min_score <= 1 and 0 <= validation < 1):
        raise InputError("--min-score must be over 0 and at most 1, and --validation from 0 to 1.")


def _export(
    entries: Sequence[Entry],
    out: Path,
    min_score: float,
    validation: float,
    ending: dict[str, object],
) -> Collected:
    left_out, rows, episodes, wins = Counter[str](), Counter[str](), 0, 0
    partial = {name: out / f".{name}" for name in (TRAIN, VALIDATION)}
    with partial[TRAIN].open("wb") as train, partial[VALIDATION].open("wb") as held:
        for path, trace in (each for entry in entries for each in _traces(entry)):
            episodes += 1
            if reason := _unfit(trace, min_score):
                left_out[reason] += 1
                continue
            wins += 1
            for example in _examples(path, trace, left_out):
                apart = draw("validation", original(example.task)) < validation
                (held if apart else train).write(msgspec.json.encode(example) + b"\n")
                rows[VALIDATION if apart else TRAIN] += 1
    if not rows[TRAIN] and ending.get("stop_reason", "complete") == "complete":
        counts = "".join(f" {reason.capitalize()}: {n}." for reason, n in left_out.items())
        raise InputError(
            f"There is no row to train on: {wins} of {episodes} episodes were won.{counts} "
            "Lower --min-score or --validation; or use a stronger teacher or more tasks, with "
            "another --out."
        )
    write_folder(out / "harness", with_memory(entries[0].harness, entries[0].memory))
    for name, file in partial.items():
        file.replace(out / name)
    if not rows[VALIDATION]:
        (out / VALIDATION).unlink()  # `datasets` cannot load a folder with an empty split
    counted = {"episodes": episodes, "wins": wins, "left_out": dict(left_out), **ending}
    sizes = {"train_rows": rows[TRAIN], "validation_rows": rows[VALIDATION]}
    result = msgspec.convert({"run_dir": str(out), **counted, **sizes}, Collected)
    storage.save(out / CARD, result)
    return result


def _traces(entry: Entry) -> Iterator[tuple[Path, Trace]]:
    assert entry.folder
    splits = "train" if entry.candidate else "*"  # a search always has dev traces too
    for path in sorted(entry.folder.glob(f"episodes/{splits}/*.jsonl")):
        trace = read_trace(path)
        if (spec := trace.start.spec) and spec.task.split in ("dev", "test"):
            raise InputError(
                f"{entry.name} holds {spec.task.split} traces, and a model trained on those could "
                "not be measured. Collect from a run with --split train."
            )
        yield path, trace


def _unfit(trace: Trace, min_score: float) -> str:
    if not (trace.start.spec and trace.outcome):
        return "unfinished episodes"
    if split_by_hash([trace.start.spec.task])[0].split != "train":
        return "episodes of held-out tasks"
    if trace.outcome.score is None:
        return "errored episodes"
    return "episodes not won" if trace.outcome.score < min_score else ""


def _examples(path: Path, trace: Trace, left_out: Counter[str]) -> Iterator[Example]:
    """A row for each reply of the policy, but those that should not be imitated."""
    spec, requests, fault = trace.start.spec, trace.requests(), ""
    assert spec
    examples = []
    for event in reversed(trace.events):  # so that a reply is met after the action that it drew
        if isinstance(event, Acted):
            bad = event.action.kind in ("invalid", "rejected")
            fault = f"{event.action.kind} replies" if bad else ""
        if (
            not isinstance(event, Answered)
            or (request := requests[event.call - 1]).role != "policy"
        ):
            continue
        if fault or event.reply.finish != "stop":
            left_out[fault or "replies cut short"] += 1
            continue
        *prompt, reply = (
            cast(Turn, as_chat(m)) for m in (*request.messages, event.reply.message())
        )
        tools = [function(tool) for tool in request.tools] or None
        teacher = event.reply.version or spec.models["policy"]["model"]
        origin = spec.task.id, spec.harness, teacher, str(path), event.call
        examples.append(Example(prompt, (reply,), tools, *origin))
    return reversed(examples)
