"""On PYTHONPATH, this counts a command's writes, in all its processes, and kills it at one.

KILL is "WRITE MANNER": `before` it, `torn` halfway through a line, or some seconds after it.
"""

import os
import signal
import sys
import threading

LEADER = int(os.environ.setdefault("KILL_GROUP", str(os.getpid())))
TALLY = os.open(os.environ["KILL_TALLY"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
WRITE, MANNER = os.environ["KILL"].split()
CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "subprocess.Popen"}


def kill():
    os.killpg(LEADER, signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)


def watch(event, arguments):
    opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not (opens or event in CHANGES) or "/tmp" in str(arguments[0]).replace("/tmp/pytest", ""):
        return
    os.write(TALLY, b".")
    if os.lseek(TALLY, 0, os.SEEK_CUR) != int(WRITE):
        return
    if MANNER == "torn" and opens and arguments[2] & os.O_APPEND and ".jsonl" in str(arguments[0]):
        os.write(os.open(arguments[0], arguments[2]), b'{"type":"re')
    if MANNER in ("before", "torn"):
        kill()
    threading.Timer(float(MANNER), kill).start()


sys.setswitchinterval(0.0001)
sys.addaudithook(watch)
