"""On PYTHONPATH, this counts a command's writes, in all its processes, and kills it at one.

KILL is "WRITE MANNER": `before` it, `torn` halfway through a line, or some seconds after it.
"""

import fcntl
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


def count(tear=lambda: None):
    write(TALLY, b".")
    if os.lseek(TALLY, 0, os.SEEK_CUR) != int(WRITE):
        return
    if MANNER == "torn":
        tear()
    if MANNER in ("before", "torn"):
        kill()
    threading.Timer(float(MANNER), kill).start()


def watch(event, arguments):
    opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (opens or event in CHANGES) and "/tmp" not in str(arguments[0]).replace("/tmp/pytest", ""):
        count()


def watched_write(file, data):
    """A log's lines go to a file that stays open, which raises no audit event."""
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_APPEND:
        count(lambda: write(file, data[: len(data) // 2]))
    return write(file, data)


write, os.write = os.write, watched_write
sys.setswitchinterval(0.0001)
sys.addaudithook(watch)
