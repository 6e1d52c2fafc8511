"""Removes the containers of a process that has died.

A process holds a file lock for as long as it lives, and its containers name the file. A watcher
that outlives it removes them at once. Should that die too, the next run does.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import filelock

HOST, LOCK = "metaharness.host", "metaharness.lock"

_watchers: list["subprocess.Popen[bytes]"] = []


def labels() -> dict[str, str]:
    return {HOST: _host(), LOCK: _own_lock().lock_file}


def begin(client: Any) -> None:
    lock = _own_lock().lock_file
    sweep(client)
    command, quiet = [sys.executable, "-P", __file__, lock], subprocess.DEVNULL
    _watchers.append(
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
    )


def sweep(client: Any) -> None:
    for each in client.api.containers(all=True, filters={"label": f"{HOST}={_host()}"}):
        with suppress(filelock.Timeout), filelock.FileLock(each["Labels"][LOCK], blocking=False):
            remove(client, each["Id"])


def remove(client: Any, name: str) -> None:
    from docker.errors import APIError, NotFound

    with suppress(APIError):  # it is not running. Without this, Podman waits ten seconds
        client.api.kill(name)
    try:
        client.api.remove_container(name, v=True, force=True)
    except APIError as error:
        if not isinstance(error, NotFound) and error.status_code != 409:  # it is on its way
            raise


def _host() -> str:
    return f"{socket.gethostname()}:{os.getuid()}"


@cache
def _own_lock() -> filelock.BaseFileLock:
    path = Path(gettempdir(), f"metaharness-{secrets.token_hex(8)}.lock")
    (lock := filelock.FileLock(path, thread_local=False)).acquire()
    return lock


def _watch(lock: str) -> None:
    sys.stdin.read()  # it ends when the owner does
    import docker

    for pause in (0.2, 3):  # the engine may still have been making one
        time.sleep(pause)
        with suppress(docker.errors.DockerException, OSError):
            sweep(docker.from_env())
    Path(lock).unlink(missing_ok=True)


if __name__ == "__main__":
    _watch(sys.argv[1])
