"""math-verify in a process of its own, since no thread can stop SymPy at 9^9^9^9."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec

from metaharness.errors import InputError, MachineError, install
from metaharness.labels import boxed

SECONDS = 10  # of CPU, so that a busy machine changes no grade
MEMORY = 2 << 30
TAIL = 2000  # the characters that are read of a reply with no box

_lock = threading.Lock()
_workers: list["subprocess.Popen[str]"] = []


def require_math() -> None:
    if not (find_spec("math_verify") and find_spec("bm25s")):
        raise InputError(f"Math needs more packages. {install('math')}")


def is_right(reply: str, answer: str) -> bool:
    """By the reply's last box, or else its last expression. It may raise `TimeoutError`."""
    with _lock:
        worker = _workers.pop() if _workers else _start()
        assert worker.stdin and worker.stdout
        given = rf"\boxed{{{box}}}" if (box := boxed(reply)) else reply[-TAIL:]
        print(json.dumps([given, answer, SECONDS]), file=worker.stdin, flush=True)
        if verdict := worker.stdout.readline():
            _workers.append(worker)
            return verdict == "True\n"
        worker.communicate()
        if worker.returncode in (-signal.SIGKILL, -signal.SIGTERM):
            raise MachineError("The process of math-verify was killed.")
        raise TimeoutError


def _start() -> "subprocess.Popen[str]":
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
    worker = subprocess.Popen(
        [sys.executable, "-Pm", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=environment,  # SymPy evaluates text, so it is given no key
        start_new_session=True,
    )
    if not (worker.stdout and worker.stdout.readline()):
        raise MachineError("math-verify does not start. Try `python -c 'import math_verify'`.")
    return worker


def _serve() -> None:
    from math_verify import parse, verify

    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    print("ready", flush=True)
    for line in sys.stdin:
        given, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, it ends even C code
        gold = answer if re.search(r"(?<!\\)\$", answer) else rf"\boxed{{{answer}}}"
        both = (parse(text, parsing_timeout=None) for text in (gold, given))
        print(verify(*both, timeout_seconds=None), flush=True)


if __name__ == "__main__":
    _serve()
