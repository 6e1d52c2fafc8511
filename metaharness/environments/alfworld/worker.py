"""The `alfworld` package behind a pipe: one JSON request a line in, one JSON reply a line out.

It runs as a script, and imports nothing from metaharness.
"""

import json
import os
import sys
from queue import SimpleQueue
from threading import Thread
from typing import Any


class Stock:
    """One game on the stock engine, set up as ALFWorld's own `AlfredTWEnv` does it."""

    def __init__(self, file: dict[str, Any]) -> None:
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        from textworld import EnvInfos
        from textworld.envs import PddlEnv

        self._env = AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))
        self._env.load(file)
        self.opening = _observation(self._env.reset())

    def step(self, command: str) -> dict[str, Any]:
        return _observation(self._env.step(command)[0])


def _observation(state: Any) -> dict[str, Any]:
    return {"text": state.feedback, "admissible": state.admissible_commands, "done": state.won}


def _listen(requests: SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)  # the parent is gone, however it ended: stop, even in the middle of a request


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the planner prints
    requests: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_listen, args=(requests,), daemon=True).start()
    games: dict[int, Stock] = {}
    while True:
        verb, key, argument = json.loads(requests.get())
        try:
            if verb == "open":
                games[key] = Stock(argument)
                reply = games[key].opening
            elif verb == "step":
                reply = games[key].step(argument)
            else:
                games.pop(key, None)
                reply = {"text": ""}
        except (Exception, SystemExit) as error:  # the planner's translator exits on bad input
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
