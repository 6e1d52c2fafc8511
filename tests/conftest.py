import os
from pathlib import Path

import pytest

from tests.mocks import MockServer

# `local/` sets this too, but a test may import torch first.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, where git has no identity and retries do not wait."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setattr("metaharness.calls.gateway.FIRST_WAIT", 0.001)
    return tmp_path


@pytest.fixture
def provider(project, monkeypatch):
    """A mock of the hosted models, which the environment points to. Set its `policy`."""
    with MockServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.rejected


@pytest.fixture
def need():
    """`need(present, reason)` skips a test on a newcomer's machine, and fails it under .ci/run."""

    def check(present, reason):
        if not present and os.environ.get("METAHARNESS_NO_SKIPS"):
            pytest.fail(f"CI must install this: {reason}")
        if not present:
            pytest.skip(reason)

    return check


@pytest.fixture(scope="session")
def data():
    """`data(VARIABLE)` is the path of real data that the variable names; without it, a skip."""

    def find(variable):
        if not os.environ.get(variable):
            pytest.skip(f"set {variable} to run this check on real data")
        return Path(os.environ[variable])

    return find
