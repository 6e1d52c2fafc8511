import os
import socket
from importlib.util import find_spec

import pytest

from metaharness.models import ModelTable, load_model
from tests.mocks import MockServer

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the product does, before torch loads


@pytest.fixture
def server(monkeypatch):
    """The mock, named by the environment. Looking up any other host fails the test."""
    strangers, look_up = [], socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(host)
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with MockServer() as mock:
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        yield mock
    assert not strangers


@pytest.fixture
async def load():
    """`load(MODEL, **table)` gives a model, and closes it after the test."""
    loaded = []

    def make(model, **settings):
        loaded.append(load_model("table", {"table": ModelTable(model, **settings)}))
        return loaded[-1]

    yield make
    for model in loaded:
        await model.close()


@pytest.fixture
def hosted(server, load, need):
    """`hosted(ROUTE, **table)` gives a model that reaches the mock in one of these ways."""
    routes = {
        "chat": {"model": "openai/gpt-5"},
        "responses": {"model": "openai/gpt-5", "api": "responses"},
        "chat-stream": {"model": "openai/gpt-5", "max_tokens": 32_000},
        "responses-stream": {"model": "openai/gpt-5", "api": "responses", "max_tokens": 32_000},
        "anthropic": {"model": "anthropic/claude-sonnet-4-5"},
        "anthropic-stream": {"model": "anthropic/claude-sonnet-4-5", "max_tokens": 32_000},
        "litellm": {"model": "litellm/openai/gpt-4o", "base_url": f"{server.url}/v1"},
        "litellm-anthropic": {
            "model": "litellm/anthropic/claude-sonnet-4-5",
            "base_url": server.url,
        },
    }

    routes["litellm-stream"] = routes["litellm"] | {"max_tokens": 16_000}

    def make(route, **settings):
        need("litellm" not in route or find_spec("litellm"), "pip install '.[litellm]'")
        return load(**routes[route] | settings)

    return make
