"""The pages as a person meets them, in Chromium."""

import json
import re
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from metaharness import api
from tests.report.viewer.conftest import follow
from tests.rl.conftest import TOY, toy  # noqa: F401
from tests.scenes import colour_of, colours, environment, run, script, write_rows

pytestmark = pytest.mark.slow

MARKUP = "</pre></script><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7*7 }}"


@pytest.fixture
def won(search, provider):
    """A search whose second candidate wins each game on its third turn."""
    obedient, idle = script("look", "wait", "win"), script("look", "wait", "sleep")
    provider.policy = lambda request: (obedient if "OBEY" in request.text else idle)(request)
    tasks = environment("games", tasks="train=[1, 2], dev=range(3, 9), test=range(9, 21)")
    return search("say('OBEY' if n == 2 else 'Try.')", "react", tasks, iterations=2)


@pytest.mark.parametrize("live", [True, False])
def test_from_a_search_to_a_diff_to_a_flipped_task_to_its_traces(won, served, browse, live):
    api.report("traces", "report.html")
    with browse(served if live else Path("report.html").resolve().as_uri()) as page:
        follow(page, re.compile("^s$"))
        expect(page.locator(".verdict h2")).to_have_text("Candidate 2 is better than the baseline.")
        expect(page.locator(".tree a")).to_have_count(3)
        drawn = "Object.values(Chart.instances).map((c) => c.data.datasets[0].data.at(-1).y)"
        assert page.evaluate(drawn) == [1, 1]

        follow(page, "See what changed")
        expect(page.locator(".goal")).to_contain_text("Idea 2")
        expect(page.locator(".patch .added")).to_have_text("+OBEY")
        expect(page.locator(".tiles")).to_contain_text("+100.0 points")

        page.locator("tbody a").first.click()
        expect(page.locator(".parting")).to_have_text("They part here, at turn 3")
        expect(page.locator(".turn[open] > summary code")).to_have_text(["sleep", "win"])
        page.locator("[data-side=after] .turn[open] .prompt > summary").click()
        expect(page.locator(".prompt[open] pre").first).to_contain_text("OBEY")

        follow(page, "After: candidate 2")
        expect(page.locator(".turn code")).to_have_text(["look", "wait", "win"])
        page.go_back()
        page.reload()
        expect(page.locator(".parting")).to_be_visible()


@pytest.mark.parametrize("live", [True, False])
def test_episodes_are_filtered_and_the_filter_has_an_address(provider, served, browse, live):
    provider.policy = lambda request: "red"
    run("zero-shot", colours(), out="traces/e")
    api.report("traces", "report.html")
    with browse(served if live else Path("report.html").resolve().as_uri()) as page:
        follow(page, re.compile("^e$"))
        rows = page.locator(".episodes tbody tr:visible")
        expect(rows).to_have_count(6)
        page.get_by_label("Outcome").select_option("lost")
        expect(rows).to_have_count(4)
        page.get_by_label("Task type").select_option("blue")
        expect(rows).to_have_count(2)
        page.get_by_label("Text").fill("ITEM 5 is")
        page.keyboard.press("Enter")
        expect(rows).to_have_count(1)
        page.reload()
        expect(rows).to_have_count(1)


@pytest.mark.parametrize("live", [True, False])
def test_text_from_tasks_and_models_stays_text(search, provider, served, browse, live):
    provider.policy = lambda request: MARKUP if "OBEY" in request.text else "no"
    for split in "train", "dev", "test":
        rows = [{"text": f"{split} {n} {MARKUP}", "label": MARKUP if n else "b"} for n in range(6)]
        write_rows(f"odd/{split}.jsonl", rows)
    change = f"say('OBEY'); Path('HYPOTHESIS.md').write_text({MARKUP!r})"
    search(change, tasks="classify:odd", label_separator="")
    api.report("traces", "report.html")
    with browse(served if live else Path("report.html").resolve().as_uri()) as page:
        for name in re.compile("^s$"), "See what changed", re.compile("[0-9a-f]{8}"), "After":
            follow(page, name)
            expect(page.locator("main")).to_contain_text(MARKUP)
            assert not page.locator("main img, main script").count()


def test_the_keyboard_reaches_a_turn_which_has_an_address(provider, served, browse):
    provider.policy = script("commit Win it", "look", "win")
    run("bpe", environment("games"), out="traces/e")
    with browse(served) as page:
        for shows in ".episodes", ".turns":
            page.keyboard.press("j")
            page.keyboard.press("Enter")
            page.wait_for_selector(f"main:focus {shows}")
        for key in "j", "j", "j", "k", "Enter":
            page.keyboard.press(key)
        expect(page).to_have_url(re.compile("turn=2$"))
        page.reload()
        expect(page.locator(".turn[open] > summary code")).to_have_text("look")
        expect(page.locator(".turn[open] .states")).to_contain_text("Win it")


def test_the_theme_follows_the_system_until_one_is_chosen(served, browse):
    with browse(served, color_scheme="dark") as page:
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 26)")
        page.get_by_role("button", name="Light theme").click()
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", "rgb(247, 248, 250)")


def test_a_run_shows_as_it_goes(provider, served, browse):
    allowed = threading.Semaphore(2)
    provider.policy = lambda request: allowed.acquire(timeout=120) and colour_of(request)
    options = {"out": "traces/e", "concurrency": 1}
    running = threading.Thread(target=run, args=("zero-shot", colours()), kwargs=options)
    with browse(served) as page:
        expect(page.locator("main")).to_contain_text("There is none yet")
        running.start()
        follow(page, re.compile("^e$"))
        expect(page.locator("main")).to_contain_text("2 won, 1 under way")
        expect(page.locator("h1 .badge")).to_have_text("running")
        allowed.release(4)
        expect(page.locator("h1 .badge")).to_have_text("complete")
        expect(page.locator(".tiles")).to_contain_text("100.0%")
    running.join()


def test_training_s_charts_hold_its_metrics(toy, served, browse):  # noqa: F811
    from metaharness_rl import api as training

    changes = [f"model={toy / 'sft'}", "grpo.updates=2"]
    training.grpo(TOY, changes=changes, out=Path("traces/grpo"))
    metrics = map(json.loads, Path("traces/grpo/metrics.jsonl").read_text().splitlines())
    updates = [entry for entry in metrics if "success" in entry]
    with browse(served) as page:
        follow(page, "grpo")
        titles = page.locator("figcaption").all_inner_texts()
        assert {"Success of the training rollouts", "Lessons in the bank"} <= set(titles)
        expect(page.locator("h1 + p")).to_have_text("train grpo · household · a model from scratch")
        for title, name in {"Meta-actions an": "meta_actions", "Total reward": "reward"}.items():
            points = "(c) => Chart.getChart(c).data.datasets[0].data.map((p) => p.y)"
            drawn = page.get_by_label(title).evaluate(points)
            assert drawn == [entry[name] for entry in updates] and len(updates) == 2
        follow(page, "update 1")
        expect(page.locator(".episodes tbody tr")).to_have_count(12)
