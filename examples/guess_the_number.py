"""Your own environment: a class with start, step and score, and a factory that lists its tasks.

metaharness eval react --tasks python:examples/guess_the_number.py:tasks --model MODEL
"""

from metaharness import Brief, Observation, Tasks


class GuessTheNumber:
    def __init__(self, secret: int) -> None:
        self.secret = secret
        self.found = False

    def start(self) -> Brief:
        return Brief(
            goal="Find my number, from 1 to 100.",
            instructions="The only command is a guess, such as 42. I answer higher or lower.",
        )

    def step(self, action: str) -> Observation:
        if not action.isdecimal() or len(action) > 3:
            return Observation("That is not a number from 1 to 100.")
        self.found = int(action) == self.secret
        if self.found:
            return Observation("Right.", done=True)
        return Observation("Higher." if int(action) < self.secret else "Lower.")

    def score(self) -> float:
        return float(self.found)


def tasks() -> Tasks:
    numbers = range(1, 101)
    return Tasks(
        GuessTheNumber, train=numbers[::3], dev=numbers[1::3], test=numbers[2::3], max_turns=8
    )
