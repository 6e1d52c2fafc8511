import html
import shutil
import threading
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from metaharness import api
from metaharness.report.figures import dollars
from metaharness.report.viewer.server import open_server
from metaharness.report.viewer.site import address
from tests.scenes import MODEL, colour_of, colours, environment, run, script, traces

SECRET = "the words of another folder"


def get(served, path, **headers):
    connection = HTTPConnection(urlsplit(served).netloc)
    connection.request("GET", urlsplit(served).path.rstrip("/") + path, headers=headers)
    response = connection.getresponse()
    return response.status, html.unescape(response.read().decode())


def page(served, view="", **query):
    return get(served, f"/page/{address(view, **query)}")[1]


def names(result):
    paths = sorted(Path(result.run_dir).glob("episodes/*/*.jsonl"))
    return [str(path.relative_to("traces")) for path in paths]


@pytest.fixture
def evaluation(provider):
    provider.policy = colour_of
    return run("zero-shot", colours(), out="traces/e")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("[::1]", 200),
        ("example.test", 403),
        ("localhost.example.test:7575", 403),
        ("127.0.0.1.example.test", 403),
        ("", 403),
    ],
)
def test_only_a_loopback_host_is_served(served, host, status):
    assert get(served, "/", Host=host)[0] == status


def test_another_user_of_the_machine_is_given_nothing(evaluation, served):
    bare = f"http://{urlsplit(served).netloc}/"
    for path in ("/", "/page/run?at=e", "/guess/page/run?at=e", "//page/run?at=e"):
        status, text = get(bare, path)
        assert status == 403 and urlsplit(served).path not in text
    assert "100.0%" in page(served, "run", at="e")


def test_the_address_that_a_browser_is_started_with_works_once(evaluation):
    with open_server("traces", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = server.single_use_url()
        assert server.secret not in url
        assert [get(url, "/")[0] for _ in range(2)] == [303, 403]
        server.shutdown()


def test_nothing_beyond_the_run_folders_is_given_out(provider, served):
    provider.policy = lambda request: SECRET
    outside = Path(run("zero-shot", colours(), out="outside", max_turns=1).run_dir).resolve()
    provider.policy = colour_of
    run("zero-shot", colours(), out="traces/e")
    trace = next(outside.glob("episodes/dev/*"))
    (outside / "harness/notes.md").write_text(SECRET)
    Path("traces/link").symlink_to(outside)
    Path("traces/e/episodes/dev/link.jsonl").symlink_to(trace)
    Path("traces/e/episodes/train").symlink_to(trace.parent)
    Path("traces/e/harness/notes.md").symlink_to(outside / "harness/notes.md")
    shutil.copytree(trace.parent, "traces/loose/episodes/dev")
    tails = [f"{start}/episodes/dev/{trace.name}" for start in ("../outside", "link", "loose")]
    for name in (*tails, str(trace), "e/episodes/dev/link.jsonl", "e/\0", "e/run.json"):
        for view in "trace", "turn":
            assert "This cannot be shown" in page(served, view, at=name)
    assert "No episode matches" in page(served, "episodes", at="e", text=SECRET)
    assert SECRET not in page(served, "diff", a="e", b="e")
    assert get(served, "/../outside/run.json")[0] == get(served, "/e/run.json")[0] == 404


def test_a_damaged_or_unfinished_trace_is_shown_as_such(evaluation, served):
    cut, damaged, empty, whole, *_ = paths = names(evaluation)
    lines = [Path("traces", name).read_bytes().splitlines(True) for name in paths]
    Path("traces", cut).write_bytes(b"".join(lines[0][:4]) + lines[0][4][:10])
    Path("traces", damaged).write_bytes(b"".join([*lines[1][:5], b"\xff{\n", *lines[1][5:]]))
    Path("traces", empty).write_bytes(b"")
    Path("traces/broken").mkdir()
    Path("traces/broken/run.json").write_text("{")
    listed = page(served, "episodes", at="e")
    assert all(each in listed for each in ("damaged (1)", "unfinished (2)", "won (3)"))
    assert "It is under way, or its run was stopped" in page(served, "trace", at=cut)
    assert "line 6 is damaged" in page(served, "trace", at=damaged)
    assert "dev item" in page(served, "turn", at=damaged)
    assert "Score 1." in page(served, "trace", at=whole)
    assert "run.json is damaged" in (home := page(served)) and "100.0%" in home


def test_opening_traces_of_test_is_one_look(provider, served):
    provider.policy = colour_of

    def looks():
        return run("zero-shot", colours(), split="test", out="traces/e")

    first, second, *_ = names(looks())
    assert first in (listed := page(served, "run", at="e")) and "test item" not in listed
    api.report("traces", "report.html")
    assert looks().test_looks == 1
    for name in first, second:
        assert "has been logged as a look" in page(served, "trace", at=name)
        assert looks().test_looks == 2


@pytest.mark.parametrize("harness", ["bpe", "compact-bpe"])
def test_a_turn_shows_its_exact_prompt_and_the_state_before_it(provider, served, harness):
    actions = "commit Find it", "go to fridge 1", "track world", "note Look first", "look"
    provider.policy = lambda request: f"<action>{actions[request.number]}</action>"
    result = run(harness, "household", limit=1, max_turns=5, out="traces/e")
    (name,), (trace,) = names(result), traces(result)
    first, last = (page(served, "turn", at=name, n=n) for n in (1, 5))
    assert all(message.content in last for message in trace.requests()[-1].messages)
    before, after = (each.partition('class="states"')[2] for each in (first, last))
    assert "Find it" in after and "<h3>Belief</h3>" in after
    if harness == "bpe":  # the other has tools of its own
        assert trace.steps()[2][1] in after and "Noted: Look first" in after
    assert "Find it" not in before and "Look first" not in before


@pytest.mark.slow
def test_a_long_list_comes_in_pages(provider, served, monkeypatch):
    monkeypatch.setattr("metaharness.report.viewer.traces.PAGE", 2)
    provider.policy = script("win")
    run("react", environment("games", tasks="unsplit=range(5)"), out="traces/e")
    assert "1 to 2 of 5" in page(served, "run", at="e")
    last = page(served, "episodes", at="e", page=3)
    assert "5 to 5 of 5" in last and "Previous" in last and "Next" not in last


def test_a_call_with_no_answer_is_not_shown_as_spent(evaluation, served):
    with Path("traces/e/spend.jsonl").open("a") as file:
        file.write('{"type":"reserved","id":99,"role":"policy","usd":2.0,"tokens":9}\n')
    shown = page(served, "run", at="e")
    assert f"<strong>{dollars(evaluation.cost_usd)}</strong>" in shown and "Up to $2.00" in shown


def test_a_damaged_ledger_hides_no_other_run_and_no_trace(evaluation, served):
    shutil.copytree("traces/e", "traces/copy")
    lines = Path("traces/e/spend.jsonl").read_text().splitlines(True)
    Path("traces/e/spend.jsonl").write_text("".join(['{"format":9}\n', *lines[1:]]))
    assert all(each in page(served) for each in ("format version 9", "100.0%", "complete"))
    assert "Episodes of e" in page(served, "run", at="e")
    api.report("traces", "summary.md")
    assert "cannot be read: `…/spend.jsonl has format" in Path("summary.md").read_text()


def test_a_trace_that_has_lost_its_start_shows_nothing(evaluation, served):
    name = names(evaluation)[0]
    assert "1 to 6 of 6" in page(served, "episodes", at="e", outcome="won")
    lines = Path("traces", name).read_text().splitlines(True)
    Path("traces", name).write_text("".join([lines[0], *lines[2:]]))
    assert "its start is gone" in page(served, "trace", at=name)
    assert "dev item" not in page(served, "turn", at=name)
    assert "damaged (1)" in page(served, "episodes", at="e")


@pytest.mark.parametrize("part", ["harness", "episodes"])
def test_a_linked_part_of_a_run_is_not_followed(evaluation, served, part):
    Path("traces/e", part).rename("elsewhere")
    Path("traces/e", part).symlink_to(Path("elsewhere").resolve())
    shown = page(served, "diff", a="e", b="e") + page(served, "episodes", at="e")
    assert {"harness": "system.md.j2", "episodes": "dev item"}[part] not in shown


@pytest.mark.slow
def test_text_is_sought_in_test_only_when_that_split_is_chosen(search, served):
    def looks():
        return len(Path(".metaharness/looks.jsonl").read_text().splitlines())

    search("say('OBEY')")
    before, found = looks(), {"at": "s/candidates/1", "text": "test item 3"}
    assert "No episode matches" in page(served, "episodes", **found) and looks() == before
    assert "1 to 1" in page(served, "episodes", split="test", **found) and looks() == before + 1


@pytest.mark.slow
def test_every_run_has_its_result_in_the_list(search, served):
    search("say('Try.')", name="lost")
    search("say('OBEY')", name="open", skip_test=True)
    search("say('OBEY')")
    options, tasks = api.Options(), colours()
    api.gate("traces/s/candidates/1/harness", "zero-shot", tasks, MODEL, options)
    api.ablate("s", None, tasks, MODEL, options)
    api.transfer("s", None, [tasks], ["openai/gpt-4.1"], options)
    api.grid(["zero-shot", "traces/s/candidates/1/harness"], tasks, [MODEL])
    api.fork(next(Path("traces/s/candidates/0").glob("episodes/dev/*")), tasks, MODEL)
    results = [
        "No candidate beat the baseline",
        "Candidate 1 won on dev, and has no verdict",
        "+100.0 points on test",
        "failed</span> -100.0 points",
        "+100.0 points, kept by 1 of 1 hunks",
        "+100.0 points, in 1 row",
        "0.0% to 100.0% on dev, in 2 rows",
        "A score of 0 becomes 0",
    ]
    listed = page(served)
    assert [each for each in results if each not in listed] == []


def test_view_starts_before_the_first_run_and_makes_no_folder(served):
    assert "There is none yet" in page(served) and not Path("traces").exists()
    with pytest.raises(api.InputError, match="frist is no run"):
        open_server("frist", 0)
