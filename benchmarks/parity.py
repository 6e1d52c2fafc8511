"""Tasks of one turn and a script that plays them, for runs whose size is what is measured."""

import os

from metaharness import Brief, Observation, Tasks

TASKS, MODEL = "python:benchmarks.parity:tasks", "python/benchmarks.parity:reply"


class Parity:
    def __init__(self, number: int) -> None:
        self.number, self.won = number, False

    async def start(self) -> Brief:
        return Brief(f"Is {self.number} odd?", wants_answer=True, task_type=f"{self.number % 5}")

    async def step(self, action: str) -> Observation:
        self.won = (action == "yes") == self.number % 2
        return Observation("", done=True)

    async def score(self) -> float:
        return float(self.won)


def tasks() -> Tasks:
    return Tasks(Parity, unsplit=range(int(os.environ["TASK_COUNT"])), max_turns=1)


def reply(request: object, seed: int) -> str:
    return "yes"
