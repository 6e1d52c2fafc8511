"""What a search knows of its candidates, and what it concludes."""

from collections.abc import Iterable, Mapping
from typing import Literal

from metaharness.evaluation.measurement import Measurement
from metaharness.evaluation.statistics import Verdict
from metaharness.evaluation.stopping import Spend, StopReason
from metaharness.types import Record


class Candidate(Record, frozen=True):
    number: int  # 0 is the baseline
    parent: int | None
    hypothesis: str
    proposer: str
    time: int
    problem: str = ""  # why the proposal was turned down; it then has no commit
    commit: str = ""
    memory: str = ""
    train: Measurement | None = None
    dev: Measurement | None = None
    test: Measurement | None = None

    @property
    def status(self) -> Literal["invalid", "partial", "ranked"]:
        if self.problem:
            return "invalid"
        return "ranked" if self.dev and self.dev.complete else "partial"

    @property
    def unfinished(self) -> bool:
        return self.status == "partial" or bool(self.train and not self.train.complete)

    @property
    def title(self) -> str:
        return self.hypothesis.partition("\n")[0]


def ranking(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The fully measured ones: by dev score, then the cheaper, then the earlier."""

    def key(candidate: Candidate) -> tuple[float, float, float, int]:
        assert candidate.dev and candidate.dev.score and candidate.dev.episode
        score, cost = candidate.dev.score.mean, candidate.dev.episode
        return -round(score, 9), round(cost.usd or 0, 12), cost.tokens, candidate.number

    return sorted((each for each in candidates if each.status == "ranked"), key=key)


def leader_of(candidates: Mapping[int, Candidate]) -> Candidate:
    return next(iter(ranking(candidates.values())), candidates[0])


class Contender(Record, frozen=True):
    number: int
    tag: str
    commit: str
    dev_score: float | None
    test_score: float | None


class SearchResult(Spend, frozen=True, kw_only=True):
    name: str
    baseline: Contender
    best: Contender
    verdict: Verdict
    gain: float | None  # on test; None until both have played all of it
    gain_ci_low: float | None
    gain_ci_high: float | None
    test_looks: int
    candidates: int  # committed, besides the baseline
    invalid: int
    episodes: int
    stop_reason: StopReason
    stop_detail: str
    run_dir: str
    repository: str
