import shutil
import sys
from contextlib import ExitStack
from functools import cache

import pytest
import pytest_asyncio

from metaharness.sandbox import Sandbox
from tests.sandbox import podman


@pytest.fixture(autouse=True)
def no_other_engine(monkeypatch, tmp_path):
    """No test may reach the machine's own container engine."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("SECRET_API_KEY", "the-host's-key")


@pytest.fixture(scope="package")
def start_engine():
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(podman.engine()))


@pytest.fixture
def engine(need, start_engine, no_other_engine, monkeypatch):
    need(shutil.which("podman") and shutil.which("runc"), "needs podman and runc")
    monkeypatch.setenv("DOCKER_HOST", start_engine())


@pytest.fixture(params=["bubblewrap", "docker", "none"])
def kind(request, need):
    if request.param == "docker":
        request.getfixturevalue("engine")
        return f"docker:{podman.IMAGE}"
    if request.param == "bubblewrap":
        need(shutil.which("bwrap"), "needs bubblewrap")
    need(sys.platform == "linux", "watches processes through /proc")
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared():
    sandboxes = {}
    yield sandboxes
    for sandbox in sandboxes.values():
        await sandbox.close()


@pytest.fixture
def sandbox(kind, shared):
    """Shared by a module's tests, which so check that a worker survives what the last one did."""
    return shared.setdefault(kind, Sandbox(kind))
