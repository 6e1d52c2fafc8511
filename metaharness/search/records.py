"""What a search knows of its candidates, and what it concludes."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from metaharness.core.types import Record
from metaharness.episode.ledger import Amount
from metaharness.run.measurement import Cost, Measurement, Score
from metaharness.run.results import MeteredResult
from metaharness.run.statistics import Gain, Verdict
from metaharness.search.objective import Standing
from metaharness.search.racing import Race, leaders

_PREDICTION = re.compile(r"^\W*prediction\W+(.+?)(?:\n\s*\n|\Z)", re.I | re.M | re.S)


class Conditions(Record, frozen=True):
    """What a search ran with. It goes into tags, so it names no server and no absolute path."""

    models: dict[str, str]  # by role
    tasks: str
    fingerprint: str  # of the tasks
    seed: int
    also_models: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        models = [self.models["policy"], *self.also_models]
        usual = dict.fromkeys(("policy", "consolidator"), models[0])
        models += [f"{role}={m}" for role, m in self.models.items() if m != usual.get(role)]
        return [f"Models: {', '.join(models)}", f"Tasks: {self.tasks}", f"Seed: {self.seed}"]


class Forerunner(Record, frozen=True):
    """A candidate of an earlier search, as a proposer may know it."""

    name: str  # SEARCH/N
    hypothesis: str
    outcome: str  # on dev
    led: bool  # to the baseline

    @property
    def title(self) -> str:
        return self.hypothesis.partition("\n")[0]


class Origin(Record, frozen=True):
    """Where a baseline came from. It is settled once, as a proposer must read the same again."""

    path: str = ""  # of its folder, from the repository's root, which is "."
    commit: str = ""
    edits: tuple[str, ...] = ()  # its files that are not as that commit has them
    shipped: str = ""
    continues: str = ""  # the tag of an earlier search's candidate
    parent: str = ""  # that one's commit
    earlier: tuple[Forerunner, ...] = ()
    exposed: str = ""  # an earlier candidate whose proposer could have read today's held-out tasks

    def lines(self) -> list[str]:
        source = f"the shipped {self.shipped}" if self.shipped else self.commit
        if self.commit and self.path:
            source += f":{' '.join(self.path.split())}"
        said = [f"Baseline: {source}{', with edits' if self.edits else ''}"] if source else []
        return [*said, f"Continues: {self.continues}"] if self.continues else said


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
    merged: int | None = None  # a second parent
    race: Race | None = None
    spent: Amount | None = None  # on searching, when this one's round ended
    tree: str = ""  # the harness's hash
    round: int = 0  # the first candidate of its round
    confined: bool | None = None  # its proposer and its code could not reach the held-out tasks
    costs: dict[str, Cost] = {}  # of an episode of each dev task
    origin: Origin | None = None  # the baseline's, unless the first release began the search
    proposal: Amount | None = None  # what it cost to write, with the proposer's trials

    @property
    def sealed(self) -> bool:
        """The first release did not say, and confined no command."""
        return (
            self.proposer not in ("command", "manual") if self.confined is None else self.confined
        )

    @property
    def status(self) -> Literal["invalid", "partial", "stopped", "led", "ranked"]:
        """Only a `ranked` one has a dev score. A race can end before dev does, either way."""
        if self.problem:
            return "invalid"
        if self.dev and self.dev.complete and (self.race or self.number == 0):
            return "ranked"
        if not (self.race and self.dev) or self.dev.errored:
            return "partial"
        return "led" if self.race.outcome == "won" else "stopped"

    @property
    def parents(self) -> list[int]:
        return [number for number in (self.parent, self.merged) if number is not None]

    @property
    def title(self) -> str:
        return self.hypothesis.partition("\n")[0]

    @property
    def outcome(self) -> str:
        """What happened to it. Of dev this gives only totals."""
        if self.status in ("invalid", "partial"):
            return f"{self.status}. {self.problem}".strip()
        said = [self.race.told] if self.race else []
        if (dev := self.dev) and dev.complete and dev.score and dev.episode:
            said.append(f"{dev.score.mean:.1%} on dev, {dev.episode.tokens:,.0f} tokens an episode")
        return f"{'; '.join(said)}."

    @property
    def prediction(self) -> str:
        found = _PREDICTION.search(self.hypothesis)
        return " ".join(found[1].split()) if found else ""


def standings(candidates: Iterable[Candidate]) -> list[Standing]:
    """Of those that have played all of dev."""
    return [
        Standing(each.number, dev.score.mean, dev.episode.usd or 0, dev.episode.tokens)
        for each in candidates
        if each.status == "ranked" and (dev := each.dev) and dev.score and dev.episode
    ]


def ancestry(candidates: Mapping[int, Candidate], number: int) -> list[Candidate]:
    """From the baseline to the candidate itself. A parent has a lower number than its child."""
    wanted = {number}
    for each in sorted(candidates, reverse=True):
        if each in wanted:
            wanted.update(candidates[each].parents)
    return [candidates[each] for each in sorted(wanted & candidates.keys())]


def best_of(candidates: Mapping[int, Candidate], result: "SearchResult | None") -> Candidate:
    """A resume that is under way can have a newer leader than the one that the verdict is on."""
    return (candidates.get(result.best.number) if result else None) or last_winner(candidates)


def last_winner(candidates: Mapping[int, Candidate]) -> Candidate:
    return candidates[leaders({n: c.race for n, c in candidates.items() if c.race})[-1]]


class Contender(Record, frozen=True):
    number: int
    tag: str
    commit: str
    dev_score: float | None
    test_score: float | None
    test_episode: Cost | None
    test_failures: dict[str, int] = {}  # episodes that scored zero, by stop reason
    test_versions: dict[str, int] = {}  # episodes, by the version of the model


class Control(Record, frozen=True):
    """The baseline on test, with several attempts at each episode."""

    attempts: int
    matched: bool  # they cost about what the search did; false if that would take too many
    chosen_by: Literal["vote", "judge"]
    score: Score
    tokens: float  # an episode: all its attempts, and the judge
    usd: float | None
    varied: int  # episodes whose attempts differed at all
    undecided: int  # comparisons in which the judge named neither, so the earlier attempt stood
    gain: Gain  # of the best candidate over it


class SearchResult(MeteredResult, frozen=True, kw_only=True):
    name: str
    baseline: Contender
    best: Contender
    verdict: Verdict
    gain: float | None  # on test; None until both have played all of it
    gain_ci_low: float | None
    gain_ci_high: float | None
    detectable_gain: float | None
    model_gains: dict[str, Gain]  # where there are several models
    margin: float | None  # of `cheapest_within`, as a score
    within_margin: bool | None  # whether test shows that the best loses no more to the baseline
    frontier: tuple[int, ...]  # candidates, by dev score against dollars and tokens
    control: Control | None
    test_looks: int
    candidates: int  # committed, besides the baseline
    invalid: int
    episodes: int
    episodes_saved: int  # by racing, less those that it played again
    repository: str
    sealed: bool | None = None  # no proposer could reach the held-out tasks
    leaked: int = 0  # held-out tasks that the best quotes; with any, there is no verdict
    caveats: tuple[str, ...] = ()  # all that weakens the verdict, in sentences
    roles: dict[str, str] = {}  # the models that played the environment's, such as its user
    proposer_calls: int = 0  # its model's share of the totals
    proposer_tokens: int = 0
    proposer_usd: float | None = None
