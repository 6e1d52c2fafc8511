"""Who has played which dev episodes, what those show, and which each should play next."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from metaharness.search.objective import Standing, ranking
from metaharness.search.ratings import Ratings

UNCHOSEN = 4  # one episode in this many comes in the split's own order
SHARED = 0.05  # added to how telling a task is, if the rival has played it more often


class Slot(NamedTuple):
    """An episode that any candidate can play: the same task, seed and model."""

    task: str
    repeat: int
    model: int = 0

    @property
    def item(self) -> Hashable:
        return self.task, self.model


class Scored(NamedTuple):
    score: float
    usd: float = 0
    tokens: float = 0


class Board:
    def __init__(self, dev: Sequence[Slot]) -> None:
        self.dev = dev
        self.results: dict[int, dict[Slot, Scored]] = {0: {}}
        self.left = {0: len(dev)}  # of dev, for each candidate
        self._repeats = max(slot.repeat for slot in dev) + 1
        self._columns = {item: n for n, item in enumerate(dict.fromkeys(s.item for s in dev))}
        self.ratings = Ratings(len(self._columns))

    def enter(self, number: int, parent: int) -> None:
        self.results[number], self.left[number] = {}, len(self.dev)
        self.ratings.enter(number, parent)

    def record(self, number: int, results: Mapping[Slot, Scored]) -> None:
        own = self.results[number]
        if new := {slot: result for slot, result in results.items() if slot not in own}:
            own |= new
            self.left[number] -= sum(slot.repeat < self._repeats for slot in new)
            self.ratings.add(number, ((self._columns[s.item], new[s].score) for s in new))

    @property
    def played(self) -> int:
        return sum(map(len, self.results.values()))

    def again(self, passes: int) -> Sequence[Slot]:
        """Dev under new seeds, after so many passes over it."""
        return [slot._replace(repeat=slot.repeat + passes * self._repeats) for slot in self.dev]

    def unplayed(self, number: int) -> list[Slot]:
        """The rest of its pass over dev, or the next pass."""
        own, slots, passes = self.results[number], self.dev, 0
        while not (rest := [slot for slot in slots if slot not in own]):
            slots = self.again(passes := passes + 1)
        return rest

    def telling(self, number: int, rival: int, count: int) -> list[Slot]:
        """Of those, the ones that say most about it.

        The rival's lucky and unlucky tasks alternate, so that no batch flatters either. Some come
        unchosen, or a cure for tasks that nobody has solved would never be seen.
        """
        due = self.unplayed(number)
        if len(due) <= count:
            return due
        columns, theirs = [self._columns[slot.item] for slot in due], self.results[rival]
        worth = self.ratings.telling([number])[0, columns] + [SHARED * (s in theirs) for s in due]
        ranked = np.lexsort((-worth.round(9), np.array([slot.repeat for slot in due])))
        luck = self.ratings.luck(rival)[columns].round(9)
        lucky, unlucky = (deque(ranked[luck[ranked] * sign >= 0].tolist()) for sign in (1, -1))
        unchosen, chosen = deque(range(len(due))), dict[int, None]()
        balance = self.ratings.luck(rival)[self.ratings.ahead(number)].sum()
        while len(chosen) < count:
            queue = unlucky if balance > 0 else lucky
            if not queue or len(chosen) % UNCHOSEN == UNCHOSEN - 1:
                queue = unchosen
            if (place := queue.popleft()) not in chosen:
                chosen[place] = None
                balance += luck[place]
        return [due[place] for place in chosen]

    def shared(self, number: int, rival: int) -> list[Slot]:
        return [slot for slot in self.results[number] if slot in self.results[rival]]

    def differences(self, number: int, rival: int) -> Iterable[float]:
        own, theirs = self.results[number], self.results[rival]
        return (own[slot].score - theirs[slot].score for slot in own if slot in theirs)

    def are_alike(self, number: int, rival: int) -> bool:
        """Whether they have had the same score and cost, in each episode that both played."""
        own, theirs, slots = self.results[number], self.results[rival], self.shared(number, rival)
        return bool(slots) and all(own[slot] == theirs[slot] for slot in slots)

    def standing(self, number: int, slots: Sequence[Slot]) -> Standing:
        results = [self.results[number][slot] for slot in slots] or [Scored(0)]
        return Standing(number, *(sum(each) / len(each) for each in zip(*results, strict=True)))

    def pair(self, number: int, rival: int) -> list[Standing]:
        """On the episodes that both played."""
        slots = self.shared(number, rival)
        return [self.standing(each, slots) for each in (number, rival)]

    def better(self, number: int, rival: int) -> int:
        return ranking(self.pair(number, rival))[0].number
