"""The terminal, the live pages and both kinds of report say the same, in Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from metaharness import api
from tests.report.viewer.conftest import follow
from tests.scenes import MODEL, cli, colour_of, colours, environment, git, run, script, write_rows

pytestmark = pytest.mark.slow

OTHER = "openai/gpt-4.1"


@pytest.fixture(params=["live", "report"])
def site(request, served):
    """Gives the address of the pages, once the runs are there."""

    def address():
        api.report("traces", "report.html")
        return served if request.param == "live" else Path("report.html").resolve().as_uri()

    return address


def test_a_report_holds_the_traces_of_the_baseline_and_the_winner_first(search, provider, browse):
    """Each of ten candidates cures a tenth of the tasks, so there are more traces than room."""

    def policy(request):
        number = int(re.findall(r"item (\d+)", request.text)[-1])
        return colour_of(request) if number % 12 < request.text.count("OBEY") else "pink"

    provider.policy = policy
    result = search("say('OBEY')", tasks=colours(dev=60), iterations=10, risk=0)
    done = api.report("s", "report.html")
    assert (result.best.number, done.traces) == (10, 200) and done.traces_left_out > 400
    with browse(Path("report.html").resolve().as_uri()) as page:
        follow(page, "See what changed")
        expect(page.locator("#flipped tr", has_text="dev item").locator("a[href]")).to_have_count(
            50
        )
        expect(page.locator("pre.goal")).to_contain_text([f"Idea {n}" for n in range(1, 11)])
        expect(page.locator(".tile", has_text="Candidate 10 on test")).to_contain_text("83.3%")
        for number in 0, 10:
            page.locator("#to-episodes").get_by_role("link", name=f"candidate {number}").click()
            expect(page.locator("tr[data-split=dev] a[href]")).to_have_count(60)
            page.go_back()


def test_every_view_has_the_control_s_weakness_and_each_model_s_gain(search, site, browse):
    git("init"), git("commit", "--allow-empty", "-m", "Start")
    result = search("say('OBEY')", control="resample", also_model=[OTHER])
    api.report("s", "summary.md")
    api.promote("s", "h", branch="b")
    texts = [Path("summary.md").read_text(), git("log", "-1", "--format=%B", "b")]
    texts += [cli(command, "s").stdout for command in ("log", "diff")]
    with browse(site()) as page:
        for name in re.compile("^s$"), "See what changed":
            follow(page, name)
            texts.append(page.locator("#verdict").inner_text())
    weak = "The control's attempts never differed, so it is no real rival."
    gains = [f"With {model}, the gain is +100.0" for model in (MODEL, OTHER)]
    for text in texts:
        assert [each for each in (weak, *gains) if each not in " ".join(text.split())] == []
    assert weak in result.caveats and weak in git("tag", "-n99", "--list", "mh/s/1")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model": OTHER}, [f"The model differs: {MODEL}, against {OTHER}."]),
        ({"max_turns": 2}, ["The turn limit differs: 8, against 2."]),
        ({"max_turns": 8, "concurrency": 1}, []),
        ({"max_reply_tokens": 50}, ["The model's max_tokens differs: none, against 50."]),
        ({"tasks": "classify:./colours"}, []),
        ({"memory": "lessons"}, ["The memory differs"]),
        ({"limit": 3}, ["They share 3 tasks, of 6 and 3."]),
        ({"split": "train"}, ["They have no scored task in common"]),
    ],
)
def test_a_comparison_first_names_what_differs(provider, served, browse, change, said):
    provider.policy = colour_of
    run("zero-shot", colours(), out="traces/a")
    write_rows("lessons/notes.jsonl", [{"text": "Say red."}])
    run("zero-shot", out="traces/b", **{"tasks": colours()} | change)
    with browse(served) as page:
        page.get_by_role("button", name="Show").click()
        expect(page.locator("h1")).to_have_text("From a to b")
        expect(page.locator("h1 + #differences li")).to_contain_text(said)
        expect(page.locator("#differences li")).to_have_count(len(said))
    lines = cli("diff", "a", "b").stdout.splitlines()
    assert ("differ in more than the harness" in lines[0]) == bool(said)
    assert all(each in lines[1] for each in said)


@pytest.mark.parametrize(
    ("text", "count"),
    [("score", 0), ("nothing happens", 1), ("<ACTION>wave", 1), ("win  game", 3), ("straße", 1)],
)
def test_the_text_filter_searches_what_was_said_and_seen(provider, site, browse, text, count):
    """The system prompt has the words too, and a trace's keys have `score`."""
    api.init("h", "react")
    with Path("h/system.md.j2").open("a") as prompt:
        prompt.write("If nothing happens, your score stays.")
    moves = {"1": script("wave", "win"), "2": script("STRASSE", "win"), "3": script("win")}
    provider.policy = lambda request: moves[re.search(r"game (\d)", request.text)[1]](request)
    step = "if action == 'wave': return 'Nothing\\nhappens.'"
    run("h", environment("games", tasks="unsplit=[1, 2, 3]", step=step), out="traces/e")
    with browse(site()) as page:
        follow(page, re.compile("^e$"))
        page.get_by_label("Text").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_have_attribute("data-shown", re.compile("text="))
        expect(page.locator(".episodes tbody tr:visible")).to_have_count(count)
