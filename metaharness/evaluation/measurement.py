"""What a set of episodes scored and cost, read from their traces."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from metaharness.evaluation.statistics import effective_size, score_interval
from metaharness.storage import file_name
from metaharness.traces.events import Answered
from metaharness.traces.reader import read_outcome, read_trace
from metaharness.types import Outcome, Record, Task

Episode = tuple[Task, int]  # and its repeat


class Score(Record, frozen=True):
    mean: float
    low: float
    high: float
    tasks: int


class Cost(Record, frozen=True):
    """Means over the scored episodes. A reused reply counts in full."""

    turns: float
    meta_actions: float
    calls: float
    tokens: float
    usd: float | None


class Measurement(Record, frozen=True):
    planned: int
    scored: int
    errored: int
    provider_errors: int
    score: Score | None
    episode: Cost | None
    stops: dict[str, int]
    failures: dict[str, str]  # for each way of failing, what the first such episode said
    subsets: dict[str, Score]
    groups: dict[str, Score]
    by_task: dict[str, float]
    cut: int = 0  # episodes begun, and left unfinished when the run stopped
    short_replies: int = 0

    @property
    def complete(self) -> bool:
        return self.scored == self.planned


def trace_path(folder: Path, task: Task, repeat: int) -> Path:
    return folder / "episodes" / task.split / f"{file_name(task.id)}.{repeat}.jsonl"


def episodes_of(tasks: Sequence[Task], repeats: int) -> list[Episode]:
    return [(task, repeat) for repeat in range(repeats) for task in tasks]


def measure(folder: Path, tasks: Sequence[Task], repeats: int) -> Measurement:
    return measure_episodes(folder, episodes_of(tasks, repeats))


def measure_episodes(folder: Path, episodes: Sequence[Episode], unasked: int = 0) -> Measurement:
    """`unasked` episodes are part of the plan, and were left out."""
    outcomes: list[Outcome] = []
    tasks = dict.fromkeys(task for task, _ in episodes)
    scores, cut = defaultdict(list), 0
    for task, repeat in episodes:
        if outcome := read_outcome(path := trace_path(folder, task, repeat)):
            outcomes.append(outcome)
            if outcome.score is not None:
                scores[task.id].append(outcome.score)
        elif path.exists():
            cut += any(isinstance(event, Answered) for event in read_trace(path).events)
    by_task = {task: fmean(own) for task, own in scores.items()}
    scored = [outcome for outcome in outcomes if outcome.score is not None]

    def parts(name: Callable[[Task], str]) -> dict[str, Score]:
        members = defaultdict[str, dict[str, float]](dict)
        for task in tasks:
            if name(task) and task.id in by_task:
                members[name(task)][task.id] = by_task[task.id]
        return {part: score_of(members[part]) for part in sorted(members)}

    return Measurement(
        planned=len(episodes) + unasked,
        scored=len(scored),
        errored=len(outcomes) - len(scored),
        cut=cut,
        short_replies=sum(outcome.short_replies for outcome in outcomes),
        provider_errors=sum(outcome.owner == "provider" for outcome in outcomes),
        score=score_of(by_task) if scored else None,
        episode=_cost(scored) if scored else None,
        stops=dict(Counter(outcome.stop for outcome in outcomes).most_common()),
        failures={o.stop: o.detail for o in reversed(outcomes) if o.owner},
        subsets=parts(lambda task: task.subset),
        groups=parts(lambda task: task.group),
        by_task=by_task,
    )


def score_of(scores: dict[str, float]) -> Score:
    mean = fmean(scores.values())
    return Score(mean, *score_interval(mean, effective_size(scores)), len(scores))


def _cost(outcomes: Sequence[Outcome]) -> Cost:
    dollars = [outcome.usd for outcome in outcomes if outcome.usd is not None]
    return Cost(
        turns=fmean(outcome.turns for outcome in outcomes),
        meta_actions=fmean(outcome.meta_actions for outcome in outcomes),
        calls=fmean(outcome.calls for outcome in outcomes),
        tokens=fmean(outcome.usage.tokens for outcome in outcomes),
        usd=fmean(dollars) if len(dollars) == len(outcomes) else None,
    )
