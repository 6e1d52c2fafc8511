"""Decides who plays which dev episodes, and who leads. It plays nothing and stores nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import Literal, NamedTuple

from metaharness.core.types import Record
from metaharness.search.board import Board, Slot
from metaharness.search.objective import EPSILON, choose, saving_of
from metaharness.search.pacing import Purse, allowance, bar

BATCH = 8  # episodes between two decisions; later, half as many as the candidate has played
SHORTLIST = 8  # rivals that are weighed for each heat
FINAL_BAR = 0.03  # of the races' bar: nothing is left to save for, but an episode must still tell

RaceOutcome = Literal["won", "cheaper", "tied", "lost", "faded", "stopped"]
_TOLD: dict[RaceOutcome, str] = {
    "won": "took the lead from {}",
    "cheaper": "is cheaper than {}, and within the margin",
    "tied": "tied with {}",
    "lost": "lost to {}",
    "faded": "led for a time, and fell back behind {}",
    "stopped": "stopped early against {}",
}


class Race(Record, frozen=True):
    """How a candidate did against the leader of its time, on the dev episodes that both played."""

    rival: int
    outcome: RaceOutcome
    episodes: int
    better: int
    worse: int
    saving: float | None = None  # the share of the rival's cost, if it won with an equal score

    @property
    def on_cost(self) -> bool:
        """The first release recorded no saving, and gave a tie only to the cheaper."""
        if self.saving is None:
            return self.outcome == "won" and not (self.better or self.worse)
        return self.saving > 0

    @property
    def label(self) -> str:
        return "won on cost" if self.on_cost else self.outcome

    @property
    def told(self) -> str:
        said = _TOLD[self.outcome].format(f"candidate {self.rival}")
        same = f"the same score on {self.episodes} episodes"
        if self.on_cost:
            less = f", for {100 * self.saving:.3g}% less" if self.saving else ""
            return f"{said} on cost ({same}{less})"
        counts = f"better on {self.better} of {self.episodes} episodes, worse on {self.worse}"
        return f"{said} ({counts if self.better or self.worse else same})"


class Heat(NamedTuple):
    number: int
    slots: Sequence[Slot]  # that the candidate is to play


def leaders(races: Mapping[int, Race]) -> list[int]:
    """From the baseline to the present leader, each of whom beat the one before."""
    beaten_by = {race.rival: number for number, race in races.items() if race.outcome == "won"}
    line = [0]
    while line[-1] in beaten_by:
        line.append(beaten_by.pop(line[-1]))
    return line


class Racing:
    """After each heat, record its results on the `board`, or add its candidate to `withdrawn`.

    With a `risk` of 0, all play all of dev. Under a `margin`, a cheaper candidate plays on while it
    may be within that of the leader.
    """

    def __init__(
        self, dev: Sequence[Slot], risk: float, margin: float | None = None, batch: int = BATCH
    ) -> None:
        self.board, self.risk, self.margin = Board(dev), risk, margin
        self.races: dict[int, Race] = {}
        self.withdrawn: set[int] = set()
        self.unrepeatable: set[int] = set()  # an episode errored, beyond their pass over dev
        self._size, self._batch = len(dev), batch

    @property
    def begun(self) -> bool:
        """Whether the baseline has played all of dev."""
        return not self.board.left[0]

    @property
    def leader(self) -> int:
        return next(n for n in reversed(leaders(self.races)) if n not in self.withdrawn)

    @property
    def favourite(self) -> int:
        """The one to build on, and after `finish` the winner."""
        if self.margin is None or not self.begun:
            return self.leader
        standings = [self.board.standing(number, self.board.dev) for number in self._whole()]
        return choose(standings, self.margin).number

    @property
    def saved(self) -> int:
        """Episodes fewer than a pass over dev for each whose race has ended."""
        decided = [0] * self.begun + [n for n in self.races if n not in self.withdrawn]
        return sum(self._size - len(self.board.results[number]) for number in decided)

    @property
    def owed(self) -> int:
        """The most dev episodes that any leader can have left to play."""
        return max(self._size - self._batch, 0) if self.risk and self.margin is None else 0

    def needs(self, money: Purse) -> float:
        """The dev episodes without which another proposal would be wasted."""
        race = min(self._pace(money), self._size) if self.risk else 0
        return max(race + self.board.left[self.leader], self._size)

    def affords(self, money: Purse) -> bool:
        """Whether the budget has room for another proposal."""
        return money.left >= money.charge + self.needs(money) * money.cost(self.favourite)

    def race(self, challengers: Sequence[int], purse: Callable[[], Purse]) -> Iterator[Heat]:
        """A round. Any candidate may play, while that is worth more than money kept for later."""
        board = self.board
        for number in challengers:
            first = self._batch if self.risk and number else self._size
            owing = first - len(board.results[number])
            if owing > 0 and board.left[number] and number not in self.withdrawn:
                yield Heat(number, board.telling(number, self.leader, owing))
        while self.risk:
            money, field = purse(), self._field()
            pace, front = self._pace(money), self._likeliest(field)
            allowed = self._size + pace * (len(board.results) - 1) - board.played
            spare = money.left - self.owed * money.cost(front)
            heat = self._bargain(challengers) or self._worthiest(field, money, 1, allowed, spare)
            if not heat and self.margin is not None and board.left[front]:
                heat = self._heat(front, 0)  # a margin is measured from a whole dev score
            if not heat:
                break
            yield heat
        self._conclude(challengers, self._field())

    def finish(self, purse: Callable[[], Purse]) -> Iterator[Heat]:
        """The final. The likeliest winner plays all of dev, and what is left goes to its rivals."""
        board = self.board
        while self.risk:
            money = purse()
            pace = self._pace(money._replace(left=inf))  # nothing is saved for later any more
            allowed = allowance(self._size, pace, len(board.results) - 1) - board.played
            if money.proposals and not self.affords(money):
                allowed = money.left  # the budget has ended the search, so nothing else can use it
            able = [
                number
                for number in self._field()
                if board.left[number] <= max(min(allowed, money.left / money.cost(number)), 0)
                or number == self.leader  # its share was kept back
            ]
            front = self._likeliest(able)
            if board.are_alike(front, self.leader):  # an edit that does nothing must not win
                front = self.leader
            if board.left[front]:
                yield self._heat(front, 0)
            elif heat := self._worthiest(able, money, FINAL_BAR, allowed, money.left):
                yield heat
            else:
                break
        self._conclude([n for n in self._field() if n not in self.races], self._whole())

    def _worthiest(
        self, field: Sequence[int], money: Purse, share: float, allowed: float, spare: float
    ) -> Heat | None:
        """The heat that should add most for its cost, if that passes a `share` of the bar."""
        front, ratings, pace = self._likeliest(field), self.board.ratings, self._pace(money)
        hopes = ratings.hopes(front)
        rivals = sorted((n for n in field if n != front), key=lambda n: -round(hopes[n], 9))
        differing = (n for n in rivals if not self._is_twin(n, front, 2 * pace))
        listed = [front, *islice(differing, SHORTLIST)]
        worths = ratings.worth(listed) / [money.cost(number) for number in listed]
        for worth, number in sorted(zip(worths.round(12), listed, strict=True), reverse=True):
            most = min(allowed, spare / money.cost(number))
            may_repeat = self.margin is None and number not in self.unrepeatable
            enough = most >= (1 if self._batch == BATCH else self._batch)  # to wait a day for
            if worth >= bar(pace) * share and enough and (may_repeat or self.board.left[number]):
                return self._heat(number, listed[number == front], most)
        return None

    def _bargain(self, challengers: Sequence[int]) -> Heat | None:
        """One that may win by its cost plays all of dev, and so does the leader."""
        left, leader = self.board.left, self.leader
        for number in set(challengers) & set(self._field()) - {leader}:
            if (left[number] or left[leader]) and self._may_do(number, leader):
                return self._heat(*sorted((number, leader), key=lambda each: -left[each]))
        return None

    def _may_do(self, number: int, leader: int) -> bool:
        """Whether it is cheaper than the leader, and may score as well as it has to."""
        if self.margin is None and not self._is_twin(number, leader, 0):
            return False
        (own, its), margin = self.board.pair(number, leader), self.margin or 0
        close = own.score + margin > its.score - EPSILON
        likely = self.board.ratings.chance(number, leader, margin) >= self.risk
        return own.cost < its.cost and (close or likely)

    def _is_twin(self, number: int, rival: int, enough: float) -> bool:
        """The ratings know nothing of shared replies, and would wait for these two to differ."""
        board = self.board
        if any(board.differences(number, rival)):
            return False
        return len(board.shared(number, rival)) >= min(enough, self._size)

    def _heat(self, number: int, rival: int, most: float = inf) -> Heat:
        count = min(max(self._batch, len(self.board.results[number]) // 2), most)
        return Heat(number, self.board.telling(number, rival, int(count)))

    def _conclude(self, challengers: Sequence[int], field: Sequence[int]) -> None:
        """Name the leader among the field, and say how each race stands."""
        board, old, line = self.board, self.leader, leaders(self.races)
        if not board.left[front := self._likeliest(field)]:
            for number in self._whole():
                front = board.better(number, front)
        if old in field and self._is_twin(front, old, 0):
            front = board.better(front, old)  # the ratings' prior alone promotes nobody
        for number in line[line.index(front if front in line else old) + 1 :]:
            self._decide(number, front, "faded")
        if front not in line:
            self._decide(front, old, "won")
        for number in filter(None, self._field()):
            race = self.races.get(number)
            if race and race.outcome in ("won", "faded"):
                self._decide(number, race.rival, race.outcome)
            elif number in challengers or (race and self._has_moved(number, race)):
                self._decide(number, front, self._outcome(number, front))

    def _has_moved(self, number: int, race: Race) -> bool:
        return race.episodes < len(self.board.shared(number, race.rival))

    def _outcome(self, number: int, leader: int) -> RaceOutcome:
        own, its = pair = self.board.pair(number, leader)
        if self.board.left[number]:
            return "stopped"
        if self.margin is not None and choose(pair, self.margin) == own:
            return "cheaper"
        return "tied" if abs(own.score - its.score) < EPSILON else "lost"

    def _decide(self, number: int, rival: int, outcome: RaceOutcome) -> None:
        differences = list(self.board.differences(number, rival))
        better, worse = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
        level = outcome == "won" and abs(sum(differences)) < EPSILON
        saving = saving_of(*self.board.pair(number, rival)) if level else None
        self.races[number] = Race(rival, outcome, len(differences), better, worse, saving)

    def _pace(self, money: Purse) -> float:
        return money.pace(self._size, self.risk)

    def _field(self) -> list[int]:
        return [n for n, own in self.board.results.items() if own and n not in self.withdrawn]

    def _whole(self) -> list[int]:
        return [number for number in self._field() if not self.board.left[number]]

    def _likeliest(self, field: Sequence[int]) -> int:
        return max(field, key=lambda number: round(self.board.ratings.skill(number), 9))
