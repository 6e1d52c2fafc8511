"""A task short enough for SmolLM2-135M to learn on a CPU: find a thing, then take it."""

from itertools import permutations, product
from random import Random

from metaharness import Brief, Observation, Tasks

PLACES = "shelf", "drawer", "basket", "crate"
THINGS = "apple", "bread", "cheese", "honey", "lemon", "onion", "rice", "salt", "sugar", "tea"


class Pantry:
    """Each thing has a usual place, and is elsewhere one time in four."""

    def __init__(self, task: dict) -> None:
        self.thing, self.places, self.hidden = task["thing"], task["places"], task["hidden"]
        self.found = self.taken = False

    def start(self) -> Brief:
        return Brief(f"Fetch the {self.thing}.", self._seen(f"Places: {', '.join(self.places)}."))

    def step(self, action: str) -> Observation:
        if action == f"take {self.thing}" and self.found:
            self.taken = True
            return Observation("Taken.", done=True)
        if action == f"search {self.hidden}":
            self.found = True
            return self._seen(f"You see the {self.thing}.")
        return self._seen("Empty." if action in self._commands() else "Nothing happens.")

    def score(self) -> float:
        return float(self.taken)

    def _commands(self) -> tuple[str, ...]:
        return (*(f"search {place}" for place in self.places), *[f"take {self.thing}"] * self.found)

    def _seen(self, text: str) -> Observation:
        return Observation(text, self._commands())


def tasks() -> Tasks:
    chance, every = Random(0), []
    for thing, places in product(THINGS, permutations(PLACES)):
        usual = PLACES[THINGS.index(thing) % len(PLACES)]
        hidden = chance.choices(PLACES, [9 if place == usual else 1 for place in PLACES])[0]
        every.append({"thing": thing, "places": places, "hidden": hidden})
    chance.shuffle(every)
    return Tasks(Pantry, train=every[:140], dev=every[140:180], test=every[180:], max_turns=6)
