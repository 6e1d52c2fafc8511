"""The viewer keeps the reader's place, in Chromium: while a run goes on, and on the way back."""

import re
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from metaharness import api
from tests.report.viewer.conftest import follow
from tests.scenes import MODEL, colour_of, colours, environment, run, script

pytestmark = pytest.mark.slow

SHORT = {"viewport": {"width": 1100, "height": 400}}


class Turnstile:
    """Lets so many through, and holds the rest until the test lets them go."""

    def __init__(self, count):
        self._free = threading.Semaphore(count)
        self.let = self._free.release

    def before(self, function):
        return lambda *arguments: self._free.acquire(timeout=120) and function(*arguments)


@contextmanager
def running(turnstile, command, *arguments, **keywords):
    thread = threading.Thread(target=command, args=arguments, kwargs=keywords)
    thread.start()
    try:
        yield
    finally:
        turnstile.let(10_000)
        thread.join()


def propose(request):
    with (request.candidate / "system.md.j2").open("a") as prompt:
        prompt.write("OBEY" if request.number == 3 else "." * request.number)
    return f"Idea {request.number}"


def searching(turnstile, proposer=propose):
    arguments = "zero-shot", colours(), MODEL, proposer, api.Options(train_size=3, concurrency=1)
    return running(turnstile, api.search, *arguments, api.Strategy(iterations=4), name="s")


def top_of(locator):
    return round(locator.bounding_box()["y"])


def test_a_running_search_keeps_the_selected_row_and_the_chosen_pair(provider, served, browse):
    provider.policy = lambda request: colour_of(request) if "OBEY" in request.text else "pink"
    gate = Turnstile(2)
    with searching(gate, gate.before(propose)), browse(served, **SHORT) as page:
        follow(page, re.compile("^s$"))
        expect(page.locator("#candidate-2 .badge")).to_be_visible()
        page.get_by_label("Compare").select_option(label="2. Idea 2")
        page.get_by_label("with").select_option(label="1. Idea 1")
        page.keyboard.press("Escape")
        for _ in range(3):
            page.keyboard.press("j")
        row = page.locator("#candidate-2 a").first
        expect(row).to_be_focused()
        before = top_of(row)

        gate.let(1)  # the winner adds a link, a node and a row, some of them above
        expect(page.locator("#candidate-3 .badge")).to_have_text("won")
        expect(row).to_be_focused()
        assert top_of(row) == pytest.approx(before, abs=1)
        chosen = page.locator("select").evaluate_all("(all) => all.map((each) => each.value)")
        assert chosen == ["s/candidates/2", "s/candidates/1"]
        drawn = "Object.values(Chart.instances).map((c) => c.data.datasets[0].data.at(-1).y)"
        assert page.evaluate(drawn) == [1, 1]
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text("to candidate 2")


def test_an_open_prompt_stays_open_while_its_trace_grows(provider, served, browse):
    gate = Turnstile(2)
    provider.policy = gate.before(script("look", "wait", "sleep", "yawn", "win"))
    evaluating = running(gate, run, "react", environment("games"), out="traces/e")
    with evaluating, browse(served, **SHORT) as page:
        follow(page, re.compile("^e$"))
        page.locator(".episodes a").click()
        for number in 2, 3:
            page.locator(f"#turn-{number} > summary").click()
            page.locator(f"#turn-{number} .prompt > summary").click()
        expect(page.locator("#turn-3")).to_contain_text("No reply has come")
        prompt = page.locator("#turn-3 .prompt > summary")
        before = top_of(prompt)

        gate.let(3)
        expect(page.locator("main")).to_contain_text("Score 1.")
        expect(page.locator("#turn-3 .body")).to_contain_text("You did sleep.")
        expect(page.locator(".prompt[open]")).to_have_count(2)
        expect(prompt).to_be_focused()
        assert page.evaluate("scrollY") and top_of(prompt) == pytest.approx(before, abs=1)


def test_a_filtered_list_goes_on_updating(provider, served, browse):
    gate = Turnstile(3)
    provider.policy = gate.before(lambda request: "red")
    with searching(gate), browse(served) as page:
        follow(page, re.compile("^s$"))
        follow(page, "episodes")
        rows = page.locator(".episodes tbody tr")
        expect(rows).to_have_count(4)
        page.get_by_label("Outcome").select_option("lost")
        expect(page).to_have_url(re.compile("outcome=lost"))
        expect(rows).to_have_count(2)
        page.get_by_label("Text").fill("item")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_have_attribute("data-shown", re.compile("text="))
        page.keyboard.press("End")
        page.keyboard.type(" half typed")

        gate.let(3)
        expect(rows).to_have_count(4)
        expect(page.get_by_label("Outcome")).to_have_value("lost")
        expect(page.get_by_label("Text")).to_have_value("item half typed")
        expect(page.get_by_label("Text")).to_be_focused()


@pytest.mark.parametrize("live", [True, False])
def test_back_leads_to_the_same_place_and_a_pair_to_the_next_flip(search, served, browse, live):
    search("say('OBEY')", tasks=colours(dev=40))
    api.report("traces", "report.html")
    with browse(served if live else Path("report.html").resolve().as_uri(), **SHORT) as page:
        follow(page, re.compile("^s$"))
        follow(page, "See what changed")
        flips = page.locator("#flipped a[href]")
        far, following = flips.nth(30), flips.nth(31).inner_text()
        far.scroll_into_view_if_needed()
        before = top_of(far)
        far.click()
        expect(page.locator("#flips")).to_contain_text("Flip 31 of")
        follow(page, "Next flip")
        expect(page.locator("h1")).to_have_text(following)
        page.keyboard.press("p")
        expect(page.locator("#flips")).to_contain_text("Flip 31 of")

        page.evaluate("history.go(-3)")
        expect(far).to_be_focused()
        assert page.evaluate("scrollY") > 1000 and top_of(far) == pytest.approx(before, abs=1)


@pytest.mark.parametrize("live", [True, False])
def test_a_turn_of_a_pair_has_an_address(provider, search, served, browse, live):
    good, idle = script("look", "wait", "win"), script("look", "sleep")
    provider.policy = lambda request: (good if "OBEY" in request.text else idle)(request)
    search("say('OBEY')", "react", environment("games", tasks="unsplit=range(20)"))
    api.report("traces", "report.html")
    url = served if live else Path("report.html").resolve().as_uri()
    with browse(url) as page:
        follow(page, re.compile("^s$"))
        follow(page, "See what changed")
        page.locator("#flipped a").first.click()
        page.locator("#turn-b3 > summary").click()
        expect(page).to_have_url(re.compile("turn=3$"))
        url = page.url
    with browse(url) as page:
        opened = page.locator(".turn[open] > summary code")
        expect(opened).to_have_text(["sleep", "wait", "sleep", "win"])
        expect(page.locator("#turn-a3 > summary")).to_be_focused()
