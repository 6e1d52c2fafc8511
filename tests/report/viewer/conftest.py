import shutil
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from metaharness.report.viewer.server import open_server
from tests.search.conftest import search  # noqa: F401

expect.set_options(timeout=30_000)


def follow(page, name):
    link = page.get_by_role("link", name=name).first
    address = link.get_attribute("href")
    link.click()
    expect(page.locator("main")).to_have_attribute("data-shown", address)


@pytest.fixture
def served(project):
    """The address of `view` on the project's traces, which need not exist yet."""
    with open_server("traces", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.url
        server.shutdown()


@pytest.fixture
def browse(need):
    """`with browse(url) as page`, which fails on a console error or a request to elsewhere."""
    need(chromium := shutil.which("chromium"), "Debian's chromium is not installed")

    @contextmanager
    def opened(url, **context):
        problems, requests = [], []
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=chromium,
                args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
            )
            page = browser.new_page(**context)
            page.on("console", lambda said: said.type == "error" and problems.append(said.text))
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on("request", lambda request: requests.append(request.url))
            page.goto(url)
            page.wait_for_selector("main[data-shown]")
            yield page
        assert not problems
        assert all(each.startswith(url.partition("#")[0]) for each in requests)

    return opened
