"""A real Ray cluster of two nodes on a private network. Neither can see the tests' folders."""

import ctypes
import fcntl
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

CLONE_NEWNET, SIOCSIFFLAGS = 0x40000000, 0x8914
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


@dataclass
class Cluster:
    home: Path
    hidden: list
    address = "127.0.0.1:6379"
    client = "ray://127.0.0.1:10001"

    @contextmanager
    def node(self, name, *arguments):
        """Gives a function that kills it, with all that it runs."""
        kept = {n: v for n, v in os.environ.items() if n in ("PATH", "PYTHONPATH", "DOCKER_HOST")}
        environment = kept | LOOPBACK | {"HOME": str(self.home), "NODE": name}
        command = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--chdir", "/"]
        command += [part for folder in self.hidden for part in ("--tmpfs", folder)]
        if name != "head":
            command[:0] = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or it would not join
        command += [
            sys.executable,
            "-um",
            "ray.scripts.scripts",
            "start",
            "--block",
            "--num-cpus=1",
        ]
        command += ["--object-store-memory=100000000", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=environment, start_new_session=True, **output) as ray:
            try:
                said = []
                while not any("Ray runtime started" in line for line in said):
                    said.append(ray.stdout.readline())
                    assert said[-1], "".join(said)
                yield lambda: os.killpg(ray.pid, signal.SIGKILL)
            finally:
                os.killpg(ray.pid, signal.SIGKILL)


@contextmanager
def only_loopback():
    """Moves this thread, and all that it starts, to a network of its own."""
    libc = ctypes.CDLL(None)
    with Path("/proc/self/ns/net").open() as usual:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", 1))  # up
            yield
        finally:
            assert libc.setns(usual.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(scope="module")
def start_cluster(tmp_path_factory):
    def start():
        stack.enter_context(only_loopback())
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is in
        hidden = [tmp_path_factory.getbasetemp(), os.environ.get("ALFWORLD_DATA")]
        cluster = Cluster(home, [*filter(None, hidden)])
        head = (
            "--head",
            "--node-ip-address=127.0.0.1",
            f"--temp-dir={home}",
            "--include-dashboard=0",
        )
        stack.enter_context(cluster.node("head", *head, "--ray-client-server-port=10001"))
        second = f"--address={cluster.address}", "--node-ip-address=127.0.0.2"
        cluster.kill_second = stack.enter_context(cluster.node("second", *second))
        return cluster

    with ExitStack() as stack:
        yield cache(start)


@pytest.fixture(autouse=True)  # so that the provider starts on the cluster's network
def cluster(need, start_cluster, monkeypatch):
    need(shutil.which("bwrap") and os.geteuid() == 0, "needs bubblewrap, and root for namespaces")
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    return start_cluster()
