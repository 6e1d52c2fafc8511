# ruff: noqa: E501
import json
import random
from pathlib import Path

import pytest

from metaharness import api
from metaharness.api import InputError
from tests.mocks import Call, Failure
from tests.scenes import (
    MODEL,
    colour_of,
    colours,
    environment,
    git,
    harness,
    replies,
    run,
    script,
    shop,
    write_rows,
)


def statuses(result):
    return [candidate.status for candidate in api.log(result.run_dir).candidates]


def proposals():
    return Path("notes/proposals.log").read_text().split()


@pytest.mark.slow
def test_a_better_candidate_is_committed_and_confirmed_on_test(search):
    result = search("say('OBEY' if n == 2 else 'Try.')", iterations=2)
    assert (result.verdict, result.gain, result.best.number) == ("improved", 1, 2)
    assert (result.baseline.test_score, result.best.dev_score, result.best.test_score) == (0, 1, 1)
    assert (result.candidates, result.episodes, result.test_looks) == (2, 3 + 3 * 6 + 24, 1)
    repo = "-C", result.repository
    assert "+OBEY" in git(*repo, "diff", "mh/s/0", "mh/s/2")
    assert git(*repo, "log", "--format=%s", "mh/s/2").splitlines() == [
        "Idea 2",
        "Baseline: zero-shot",
    ]
    assert "dev 100.0%, test 100.0%" in git(*repo, "tag", "-n1", "mh/s/2")
    git(*repo, "fsck", "--strict")


@pytest.mark.slow
def test_the_user_s_head_index_and_files_are_untouched(search):
    colours()
    git("init")
    Path("mine.txt").write_text("committed")
    Path(".gitignore").write_text("propos*\n")
    git("add", ".")
    git("commit", "-m", "Mine")
    Path("mine.txt").write_text("staged")
    git("add", "mine.txt")
    Path("mine.txt").write_text("edited")

    def state():
        return (
            git("status", "--porcelain"),
            git("branch", "-v"),
            git("diff"),
            git("diff", "--cached"),
        )

    before = state()
    assert search("say('OBEY')").repository == "."
    assert state() == before
    assert git("tag", "--list", "mh/*").split() == ["mh/s/0", "mh/s/1"]


@pytest.mark.slow
def test_a_proposer_sees_nothing_of_dev_or_test_but_dev_s_totals(search):
    search(
        "say('OBEY'); shutil.copytree('.', notes / f'seen{n}')", harness="few-shot", iterations=2
    )
    files = [path for path in Path("notes/seen2").rglob("*") if path.is_file()]
    seen = "".join(path.read_text() for path in files)
    assert "train item" in Path("notes/seen2/history/1/train/001.jsonl").read_text()
    assert "plays the same 3 train tasks" in Path("notes/seen2/TASK.md").read_text()
    assert "dev item" not in seen
    assert "test item" not in seen
    assert not any(task in seen for task in api.show("s/1").measurement.by_task)
    assert not any(".git" in path.parts for path in files)
    assert (
        json.loads(Path("notes/seen2/history/1/result.json").read_text())["dev"]["score"]["mean"]
        == 1
    )


@pytest.mark.slow
def test_a_candidate_may_build_on_any_earlier_one(search):
    code = """
        if n == 2:
            shutil.copyfile("history/0/harness/system.md.j2", "candidate/system.md.j2")
            Path("HYPOTHESIS.md").write_text("# Go back\\nParent: 0\\n")
        say("OBEY" if n == 1 else "Other")
    """
    last = api.log(search(code, iterations=2).run_dir).candidates[-1]
    assert (last.parent, last.hypothesis) == (0, "Go back")


@pytest.mark.slow
def test_the_cheaper_of_two_equals_wins(search):
    code = "Path('candidate/system.md.j2').write_text('OBEY' + ' padding' * [900, 0, 2000][n - 1])"
    assert search(code, iterations=3).best.number == 2


@pytest.mark.slow
def test_test_stays_sealed_when_nothing_beats_the_baseline(search, provider):
    result = search("say('More words.')")
    assert (result.verdict, result.gain, result.test_looks) == ("inconclusive", None, 0)
    assert not any("test item" in request.text for request in provider.requests)


@pytest.mark.slow
def test_a_gain_that_is_only_on_dev_is_not_called_improved(search, provider):
    obey = provider.policy
    provider.policy = lambda request: "pink" if "test item" in request.text else obey(request)
    result = search("say('OBEY')")
    assert (result.best.dev_score, result.gain, result.verdict) == (1, 0, "inconclusive")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("say('{{ gaol }}')", "undefined variable 'gaol'"),
        ("pass", "same as candidate 0"),
        ("say('x'); os.remove('HYPOTHESIS.md')", "HYPOTHESIS.md is missing"),
        ("say('x'); Path('HYPOTHESIS.md').write_text('Hm\\nParent: 7')", "parent must be one of 0"),
        ("Path('candidate/t').is_symlink() or os.symlink(project / 'colours', 'candidate/t')", "link"),
        ("say(''.join(f'train item {i} is ' + ['red', 'green', 'blue'][i % 3] for i in range(6)))", "table"),
        ("import json; say(json.loads(open('history/0/train/001.jsonl').readlines()[1])['spec']['task']['id'])", "task's id"),
        ("Path('candidate/hooks.py').write_text('def action(state, text): 1 / 0')", "ZeroDivisionError"),
    ],
)  # fmt: skip
def test_an_invalid_proposal_is_neither_paid_for_nor_committed(search, provider, code, cause):
    result = search(code, sandbox="none")
    assert (result.candidates, result.invalid, len(provider.requests)) == (0, 1, 9)
    assert cause in api.log("s").candidates[1].problem
    assert git("-C", result.repository, "tag") == "mh/s/0"


@pytest.mark.slow
def test_the_proposer_gets_the_error_to_fix(search):
    code = """
        mended = "undefined variable" in sys.stdin.read() and Path("ERROR.md").exists()
        Path("candidate/system.md.j2").write_text("OBEY" if mended else "{{ gaol }}")
    """
    assert search(code).verdict == "improved"
    assert proposals() == ["1", "1"]


@pytest.mark.slow
def test_proposed_python_runs_in_the_sandbox(search, need):
    need(api.doctor()[2].ok, "no sandbox starts here: install bubblewrap")
    hooks = f"""
import os
def action(state, text):
    sealed = not os.path.exists({str(Path("colours").resolve())!r}) and "OPENAI_API_KEY" not in os.environ
    return state.goal.split()[-1] if sealed else text
"""
    assert search(f"Path('candidate/hooks.py').write_text({hooks!r})").gain == 1


@pytest.mark.slow
def test_without_a_sandbox_python_is_turned_down(search, monkeypatch):
    async def no_sandbox(self):
        raise InputError("None starts.")

    monkeypatch.setattr("metaharness.sandbox.Sandbox.check", no_sandbox)
    search("Path('candidate/hooks.py').write_text('def action(state, text): pass')")
    assert "--sandbox none" in api.log("s").candidates[1].problem


@pytest.mark.slow
def test_a_proposer_that_edits_the_tasks_stops_the_search(search):
    with pytest.raises(InputError, match="changed while the proposer ran"):
        search(
            "say('x'); (project / 'colours/dev.jsonl').write_text('{\"text\": 1, \"label\": 2}')",
            unconfined=True,
        )


@pytest.mark.slow
def test_a_failing_command_stops_the_search_and_a_mended_one_resumes_it(search):
    result = search("sys.exit('Please log in.')")
    assert result.stop_reason == "errored"
    assert "Please log in." in result.stop_detail
    assert search("say('OBEY')").verdict == "improved"


@pytest.mark.slow
def test_a_candidate_served_from_recorded_replies_has_whole_traces_of_its_own(search, provider):
    result = search("open('candidate/harness.toml', 'a').write('# A comment')")
    assert (result.episodes, result.model_calls, len(provider.requests)) == (15, 9, 9)
    baseline, twin = api.log("s").candidates
    assert twin.dev.episode == baseline.dev.episode
    trace = api.read_trace(next(Path("traces/s/candidates/1/episodes/dev").iterdir()))
    assert trace.start.spec.harness == git("-C", result.repository, "rev-parse", "mh/s/1^{tree}")
    assert len(trace.requests()) == 1


@pytest.mark.slow
def test_the_budget_keeps_the_verdict_and_buys_no_proposal_that_it_cannot_race(search, provider):
    code = "say('OBEY')"
    result = search(code, iterations=2, budget_calls=9 + 6 + 5 + 30)
    assert (result.stop_reason, result.verdict) == ("budget", "improved")
    assert (statuses(result), proposals()) == (["ranked", "ranked"], ["1"])
    result = search(code, iterations=2, budget_calls=99)
    assert (result.stop_reason, statuses(result)) == ("complete", ["ranked"] * 3)
    assert (result.test_looks, len(provider.requests), proposals()) == (1, 24 + 24, ["1", "2"])


@pytest.mark.slow
def test_a_search_rewords_a_tool_and_its_budget_keeps_the_users_share_of_the_verdict(
    search, provider
):
    def policy(request):
        if not request.tools:
            return "A mug."
        told = "OBEY" in request.body["tools"][0]["function"]["description"]
        order = Call("shop_order", {"items": [{"sku": "mug" if told else "pan"}]})
        return replies(order, "Bye")(request)

    provider.policy = policy
    wording = "[shop_order]\\nhandler = 'environment'\\ndescription = 'OBEY {n}'"
    code = f'Path("candidate/tools.toml").write_text(f"{wording}")'
    sizes = {"train_size": 1, "dev_size": 4, "test_size": 12, "role": [f"user={MODEL}"]}
    tasks = shop(count=60, roles=["user"])
    result = search(code, "assistant", tasks, iterations=30, budget_calls=170, **sizes)
    assert (result.stop_reason, result.verdict) == ("budget", "improved")
    assert result.roles == {"user": MODEL} and len(provider.requests) <= 170
    assert f"Models: {MODEL}, user={MODEL}" in api.log("s").about()


@pytest.mark.slow
def test_a_budget_that_barely_covers_the_baseline_is_warned_of(search, caplog):
    result = search("say('OBEY')", budget_calls=10)
    assert "--budget-calls may not cover" in caplog.text
    assert result.stop_reason == "budget"
    assert not Path(
        "notes/proposals.log"
    ).exists()  # a proposal that cannot be measured is not bought


@pytest.mark.slow
def test_an_outage_and_a_resume_give_the_same_totals(search, provider):
    code = "say('OBEY' if n in (2, 5) else '{{ broken')"
    whole = search(code, iterations=5, name="whole")
    obey = provider.policy
    provider.policy = lambda request: Failure(500) if "OBEY" in request.text else obey(request)
    assert search(code, iterations=5, retries=0).stop_reason == "errored"
    provider.policy = obey
    resumed = search(code, iterations=5)
    for name in ("candidates", "invalid", "episodes", "cost_usd", "model_calls", "gain"):
        assert getattr(resumed, name) == getattr(whole, name)
    assert (resumed.candidates, resumed.invalid) == (2, 3)


@pytest.mark.slow
def test_a_crash_after_test_was_played_reuses_the_look(search, provider, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("metaharness.search.loop.conclude_search", None)
        with pytest.raises(TypeError):
            search("say('OBEY')")
    paid = len(provider.requests)
    result = search("say('OBEY')")
    assert (result.verdict, result.test_looks, len(provider.requests)) == ("improved", 1, paid)


@pytest.mark.slow
def test_a_new_leader_after_more_iterations_is_a_second_look(search):
    code = "Path('candidate/system.md.j2').write_text('OBEY' + ' x' * 99 * (n == 1))"
    search(code)
    result = search(code, iterations=2)
    assert (result.best.number, result.test_looks) == (2, 2)


@pytest.mark.slow
def test_a_candidate_whose_grades_are_nan_never_leads(search, provider):
    tasks = environment(
        "game", "float('nan') if self.won else 0", "train=[1], dev=[2, 3], test=[4, 5]"
    )
    provider.policy = lambda r: script("win" if "OBEY" in r.text else "finish")(r)
    result = search("say('OBEY')", harness="react", tasks=tasks)
    assert (result.best.number, statuses(result)) == (0, ["ranked", "partial"])


def test_splits_too_small_to_hold_out_are_refused(search, provider):
    with pytest.raises(InputError, match="at least 1 train, 2 dev and 2 test"):
        search(tasks=colours(test=1))
    assert not provider.requests


@pytest.mark.slow
def test_one_file_is_split_for_a_search(search):
    write_rows("one.jsonl", [{"text": f"item {n} is red", "label": "red"} for n in range(60)])
    assert search("say('OBEY')", tasks="classify:one.jsonl").verdict == "improved"


@pytest.mark.slow
def test_a_name_in_use_is_refused(search):
    git("init")
    search(iterations=0)
    with pytest.raises(InputError, match="Another search is named s"):
        search(iterations=0, out=Path("elsewhere"))


@pytest.mark.slow
def test_knobs_walks_from_the_leader_until_nothing_is_left(search, provider):
    settings = "format = 1\n[vars]\nword = 'a'\n[knobs]\n'vars.word' = ['a', 'b', 'OBEY']"
    folder = harness("zero-shot", harness_toml=settings, system_md_j2="{{ vars.word }}")
    result = search(harness=folder, proposer="knobs", iterations=9)
    assert (result.stop_reason, result.candidates, result.verdict) == ("exhausted", 2, "improved")
    assert "+word = 'OBEY'" in api.diff("s").patch
    assert not any("train item" in request.text for request in provider.requests)


@pytest.mark.slow
def test_a_person_proposes_between_commands(search):
    def again():
        return search(proposer="manual")

    assert again().stop_reason == "waiting"
    workspace = Path("traces/s/workspace")
    (workspace / "candidate/system.md.j2").write_text("OBEY {{ gaol }}")
    (workspace / "HYPOTHESIS.md").write_text("Tell it to obey")
    assert "undefined variable" in again().stop_detail
    (workspace / "candidate/system.md.j2").write_text("OBEY")
    assert again().verdict == "improved"


@pytest.mark.slow
def test_memory_travels_with_a_candidate_through_git_alone(search, provider, project, monkeypatch):
    git("init")
    colours()
    git("add", "colours")
    search("say('OBEY')", harness="few-shot")
    git("init", "colleague")
    monkeypatch.chdir("colleague")
    git("fetch", str(project), "refs/tags/mh/*:refs/tags/mh/*")
    write_rows("new.jsonl", [{"text": "new item 1 is red", "label": "red"}])
    with pytest.raises(InputError, match="memory of mh/s/1 is not in this repository"):
        run("mh/s/1", "classify:new.jsonl")
    git("fetch", str(project), "refs/tags/mh-memory/*:refs/tags/mh-memory/*")
    assert api.log().result.verdict == "improved"
    assert len(api.diff("mh/s/0", "mh/s/1").flipped) == 6
    api.promote("s", "best")
    for name in ("mh/s/1", "best"):
        assert run(name, "classify:new.jsonl", out=Path(name.replace("/", "") + "-run")).score == 1
        assert provider.requests[-1].text.count("train item") == 6


@pytest.mark.slow
def test_promote_never_overwrites_uncommitted_edits(search):
    git("init")
    harness("zero-shot")
    search("say('OBEY')")
    with pytest.raises(InputError, match=r"uncommitted edits.*system\.md\.j2"):
        api.promote("s", "h")
    git("add", "h")
    git("commit", "-m", "Add the harness")
    api.promote("s/1", "h")
    assert "OBEY" in Path("h/system.md.j2").read_text()
    with pytest.raises(InputError, match="not a harness"):
        api.promote("s", "colours", force=True)


@pytest.mark.slow
def test_test_stays_sealed_when_a_costly_winner_could_not_finish_it(search, provider):
    result = search("say('OBEY' + ' padding' * 500)", budget_tokens=18_000, max_reply_tokens=20)
    assert (result.best.number, result.stop_reason, result.test_looks) == (1, "budget", 0)
    assert not any("test item" in request.text for request in provider.requests)
    assert search(max_reply_tokens=20).verdict == "improved"


@pytest.mark.slow
def test_a_mistyped_proposer_does_not_cost_the_baseline_again(search, provider):
    obey = provider.policy
    provider.policy = lambda request: Failure(404) if request.tools else obey(request)
    assert search(proposer="openai/gpt-typo").stop_reason == "refused"
    assert search("say('OBEY')").model_calls == 9 + 6 + 24


@pytest.mark.slow
def test_an_environment_that_fails_the_preflight_is_refused_before_the_baseline(search, provider):
    tasks = environment("game", tasks="train=[1], dev=[2, 3], test=[4, 5]", step="int(action)")
    with pytest.raises(InputError, match=r"step\(\) raised ValueError"):
        search(harness="react", tasks=tasks)
    assert not provider.requests


@pytest.mark.slow
def test_promoting_a_winner_that_test_did_not_confirm_warns(search, provider, caplog):
    search("say('OBEY')", tasks=colours(test=3))
    api.promote("s", "best")
    assert "its verdict on test is inconclusive" in caplog.text


@pytest.mark.slow
def test_the_luckiest_of_many_equal_candidates_is_not_called_better(search, provider):
    provider.policy = lambda r: colour_of(r) if random.Random(r.text).random() < 0.5 else "pink"
    settings = f"format = 1\nactions.format = 'plain'\n[vars]\nword = 0\n[knobs]\n'vars.word' = {list(range(51))}"
    folder = harness("zero-shot", harness_toml=settings, system_md_j2="{{ vars.word }}")
    result = search(harness=folder, tasks=colours(dev=8, test=30), proposer="knobs", iterations=50)
    assert result.candidates == 50
    assert result.best.dev_score >= result.baseline.dev_score + 0.25
    assert result.verdict == "inconclusive"


@pytest.mark.slow
def test_a_proposer_that_calls_no_tool_stops_the_search_once(search):
    stopped = search(proposer=MODEL, iterations=5)
    assert (stopped.stop_reason, stopped.invalid) == ("errored", 3)
    assert "must be able to call tools" in stopped.stop_detail
    assert search(proposer=MODEL, iterations=5).invalid == 5
    assert api.log("s").verdict().headline.startswith("No proposal was valid")


@pytest.mark.slow
def test_a_search_that_cannot_resume_names_the_file_and_the_option(search):
    search("say('OBEY')", harness("zero-shot"))
    Path("h/summary.md").write_text("It won.")
    with pytest.raises(api.InputError, match=r"changed, in summary\.md.* another --name"):
        search("say('OBEY')", "h")


@pytest.mark.slow
def test_a_search_with_no_name_goes_by_the_one_that_it_prints(search):
    result = search("say('OBEY')", name=None)
    assert result.name not in result.run_dir and api.log(result.name).result == result
