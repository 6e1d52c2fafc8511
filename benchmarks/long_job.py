"""One 5,000-turn `migration` through the command line, killed halfway and resumed.

A script plays, behind a loopback mock of a provider. So this measures the harness, and no agent.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise

from benchmarks.migration_script import reply
from tests.mocks import Incoming, MockServer

TURNS, PART = 5000, 1000


def main() -> None:
    calls: list[tuple[int, int, float, float]] = []  # turn, characters, arrival, departure
    halfway = threading.Event()

    def policy(request: Incoming) -> str:
        arrival, turn = time.perf_counter(), int(re.findall(r"is turn (\d+)", request.text)[-1])
        answer = reply(request.text)
        calls.append((turn, len(request.text), arrival, time.perf_counter()))
        if turn == TURNS // 2:
            halfway.set()
        return answer

    with MockServer(policy) as server, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "metaharness", "eval", "long-bpe", "--json"]
        command += [
            "--tasks",
            f"migration:{TURNS}",
            "--limit",
            "1",
            "--model",
            "openai/gpt-6.2-sol",
        ]
        place = {"cwd": folder, "env": os.environ | server.env}
        with subprocess.Popen(command, **place) as first:
            while first.poll() is None and not halfway.wait(1):
                pass
            first.kill()
        before, restart = len(calls), time.perf_counter()
        result = json.loads(subprocess.check_output(command, **place))
    turns = calls[-1][0]
    print(f"score {result['score']} after {turns:,} turns and {len(calls):,} calls")
    print(f"killed at turn {calls[before - 1][0]:,}", end="; ")
    print(f"the first new call came {calls[before][2] - restart:.1f} s after the restart")
    gaps = {later[0]: later[2] - earlier[3] for earlier, later in pairwise(calls)}
    times = []
    for start in range(1, TURNS, PART):
        part = range(start, start + PART)
        times.append(statistics.median(gaps[turn] for turn in part if turn in gaps))
        longest = max(size for turn, size, _, _ in calls if turn in part)
        print(f"turns {start:,} to {part[-1]:,}: {times[-1] * 1000:.2f} ms a turn, ", end="")
        print(f"{times[-1] / times[0]:.2f} times the first; prompts up to {longest:,} characters")


if __name__ == "__main__":
    main()
