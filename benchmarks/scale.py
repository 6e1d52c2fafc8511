"""Many episodes at once, and many in all. Each run is a command of its own on a loopback server.

python -m benchmarks.scale GAMES [flight] [repeats] [tasks]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from resource import struct_rusage
from urllib.request import urlopen

from benchmarks import parity
from benchmarks.provider import provider

IN_FLIGHT, DELAY, TURNS = 1_000, 2, 30
SIZES = 10_000, 100_000


def evaluate(environment: dict[str, str], *arguments: object) -> tuple[dict, float, struct_rusage]:
    """Its result, its seconds from launch to exit, and what it used."""
    line = [sys.executable, "-m", "metaharness", "eval", *map(str, arguments)]
    line += ["--model", "openai/gpt-4.1", "--budget-usd", "1e6", "--out", "run", "--json"]
    environment = environment | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        start, quiet = time.monotonic(), subprocess.DEVNULL
        process = subprocess.Popen(line, cwd=folder, env=environment, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        assert status == 0
        result = json.loads(Path(folder, "run/result.json").read_bytes())
    return result, seconds, usage


def flight(games: str) -> None:
    """Two episodes a place. The ideal is 1,000 calls every two seconds."""
    with provider(DELAY) as environment:
        sizes = "--limit", 100, "--repeats", 2 * IN_FLIGHT // 100, "--max-turns", TURNS
        tasks = "--tasks", f"alfworld:{games}", "--concurrency", IN_FLIGHT
        result, seconds, usage = evaluate(environment, "react", *tasks, *sizes)
        with urlopen(f"{environment['OPENAI_BASE_URL']}/arrivals") as answer:
            arrivals = json.load(answer)
    assert len(arrivals) == result["scored"] * TURNS == 2 * IN_FLIGHT * TURNS
    middle, ideal = arrivals[len(arrivals) // 10 : -len(arrivals) // 10], IN_FLIGHT / DELAY
    print(
        f"{IN_FLIGHT:,} in flight: {len(middle) / (middle[-1] - middle[0]) / ideal:.1%} of the "
        f"ideal over the middle 80% of calls, and {len(arrivals) / seconds / ideal:.1%} from "
        f"launch to exit. {1000 * sum(usage[:2]) / len(arrivals):.2f} ms of CPU a call, "
        f"{usage.ru_maxrss / 1000:.0f} MB"
    )


def growth(what: str) -> None:
    """Episodes of one turn: more repeats of 1,000 tasks, or more tasks."""
    figures = []
    with provider() as environment:
        for size in SIZES:
            tasks = size if what == "tasks" else 1_000
            environment["TASK_COUNT"] = str(tasks)
            sizes = "--tasks", parity.TASKS, "--repeats", size // tasks, "--concurrency", 100
            result, seconds, usage = evaluate(environment, "zero-shot", *sizes)
            assert result["scored"] == size
            figures.append((1000 * seconds / size, memory := usage.ru_maxrss / 1000))
            print(f"{size:,} episodes of {tasks:,} tasks: {figures[-1][0]:.2f} ms, {memory:.0f} MB")
    pace, memory = (after / before - 1 for before, after in zip(*figures, strict=True))
    print(f"By {what}: time an episode {pace:+.0%}, peak memory {memory:+.0%}")


if __name__ == "__main__":
    for name in sys.argv[2:] or ("flight", "repeats", "tasks"):
        flight(os.path.realpath(sys.argv[1])) if name == "flight" else growth(name)
