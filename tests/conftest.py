import os
from pathlib import Path

import pytest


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
