"""Racing, rounds, objectives, evidence and the control, through whole searches."""

import json
import logging
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from metaharness import api
from metaharness.api import InputError
from tests.mocks import Failure
from tests.scenes import MODEL, cli, colour_of, colours, environment, git, harness, script

KEEP_TASK = "shutil.copy('TASK.md', notes / f'task{n}.md')\n"


def knobs(*words):
    settings = f"format = 1\nactions.format = 'plain'\n[vars]\nword = '{words[0]}'\n[knobs]\n"
    settings += f"'vars.word' = {list(words)}"
    return harness("zero-shot", harness_toml=settings, system_md_j2="{{ vars.word }}")


def by_skill(request):
    """Right with the chance that the prompt names."""
    skill = int(re.findall(r"skill(\d+)", request.text)[-1])
    return colour_of(request) if random.Random(request.text).random() * 100 < skill else "pink"


def records(name):
    return [(c.status, c.race, c.dev.by_task if c.dev else None) for c in api.log(name).candidates]


@pytest.fixture
def skills(search, provider):
    provider.policy = by_skill
    given = {"harness": knobs(*(f"skill{n}" for n in (40, 1, 80, 2, 99))), "proposer": "knobs"}
    return lambda **more: search(tasks=colours(dev=90, test=20), iterations=4, **given | more)


@pytest.mark.slow
def test_racing_finds_the_same_winner_for_fewer_episodes(skills):
    raced, full = skills(), skills(name="full", risk=0)
    assert raced.best.number == full.best.number == 4
    assert (raced.best.dev_score, raced.gain) == (full.best.dev_score, full.gain)
    assert raced.model_calls + raced.episodes_saved == full.model_calls == 5 * 90 + 40
    assert raced.episodes_saved > 150
    statuses = [status for status, _, _ in records("s")]
    assert statuses == ["ranked", "stopped", "led", "stopped", "ranked"]
    assert "stopped +0" in cli("log", "s").stdout


@pytest.mark.slow
@pytest.mark.parametrize("proposals", [1, 3])
def test_a_search_that_is_cut_again_and_again_makes_the_same_decisions(skills, provider, proposals):
    whole = skills(name="whole", proposals=proposals)
    for cut in range(95, whole.model_calls, 37):
        end = len(provider.requests) + (95 if cut == 95 else 37)
        provider.policy = lambda r, end=end: Failure(401) if r.number >= end else by_skill(r)
        skills(proposals=proposals)
    provider.policy = by_skill
    assert skills(proposals=proposals).model_calls == whole.model_calls
    assert records("s") == records("whole")


@pytest.mark.slow
def test_more_iterations_after_a_verdict_go_on_as_one_longer_search_would(search, provider):
    provider.policy = by_skill
    given = {"harness": knobs("skill30", "skill70", "skill99"), "tasks": colours(dev=60)}
    search(proposer="knobs", iterations=1, **given)
    search(proposer="knobs", iterations=2, **given)
    search(proposer="knobs", iterations=2, name="long", **given)
    longer, at_once = ([(r.rival, r.outcome) for _, r, _ in records(n)[1:]] for n in ("s", "long"))
    assert longer == at_once == [(0, "won"), (1, "won")]
    assert records("s")[1][0] == "ranked"  # what the first verdict paid for still shows


@pytest.mark.slow
def test_the_budget_keeps_the_rest_of_dev_for_a_leader_that_won_early(skills):
    result = skills(budget_calls=90 + 8 + 24 + 140)
    assert (result.stop_reason, result.best.number) == ("budget", 2)
    assert result.gain is not None


def test_a_challenger_that_is_ahead_when_the_budget_ends_is_finished_and_judged(search, provider):
    provider.policy = by_skill
    given = {"harness": knobs("skill40", "skill99"), "tasks": colours(dev=16, test=20)}
    result = search(proposer="knobs", iterations=1, budget_calls=16 + 16 + 55, **given)
    assert (result.best.number, result.verdict) == (1, "improved")
    assert [status for status, _, _ in records("s")] == ["ranked", "ranked"]


@pytest.mark.slow
def test_proposals_of_a_round_are_written_at_once_and_a_twin_is_turned_down(search):
    code = """
        import time
        (notes / f"began{n}").touch()
        for _ in range(600):
            if len(list(notes.glob("began*"))) == 3:
                break
            time.sleep(0.1)
        else:
            sys.exit("Alone.")
        shutil.copy("TASK.md", notes / f"task{n}.md")
        say("Try." if n == 1 else "OBEY")
    """
    result = search(code, iterations=3, proposals=3)
    assert (result.verdict, result.best.number, result.invalid) == ("improved", 2, 1)
    assert api.log("s").candidates[3].problem == "It is the same as candidate 2."
    focuses = [
        re.findall("look first at (.*)", Path(f"notes/task{n}.md").read_text()) for n in (1, 2, 3)
    ]
    assert not focuses[0] and focuses[1] != focuses[2]


@pytest.mark.slow
def test_a_changed_check_is_paid_for_from_the_turn_where_it_first_matters(search, provider):
    tasks = environment("game", tasks="train=[1], dev=[2, 3], test=[4, 5]")
    provider.policy = script("look", "look", "finish", "win")
    check = "def before_finish(state, text): return 'Not yet.'"
    code = f"Path('candidate/checks.py').write_text({check!r})"
    result = search(code, harness="react", tasks=tasks, sandbox="none", risk=0)
    assert result.gain == 1
    assert result.model_calls == 3 * 3 + 2 * 1 + 2 * (3 + 4)  # test shares nothing


@pytest.mark.slow
def test_the_cheapest_within_a_margin_wins_and_the_frontier_is_kept(search, provider):
    def policy(request):
        lapse = "terse" in request.text and "item 0 " in request.text
        return "pink" if lapse or "mute" in request.text else colour_of(request)

    provider.policy = policy
    given = {"harness": knobs("long " * 200, "terse words", "mute"), "proposer": "knobs"}
    result = search(tasks=colours(dev=20, test=80), iterations=2, cheapest_within=10, **given)
    assert (result.best.number, result.frontier, result.within_margin) == (1, (0, 1), True)
    assert result.best.test_episode.tokens < result.baseline.test_episode.tokens / 10
    assert "loses at most 10 points" in cli("log", "s").stdout
    assert search(tasks="classify:colours", iterations=2, name="t", **given).best.number == 0


@pytest.mark.slow
def test_the_detectable_gain_and_hopeless_settings_are_named_before_spending(provider, caplog):
    def dry(tasks, **options):
        caplog.clear()
        options, strategy = api.Options(**options), api.Strategy(control="resample")
        api.estimate_search("zero-shot", tasks, "openai/gpt-4o", "manual", options, strategy)
        return caplog.text

    caplog.set_level(logging.INFO, "metaharness")
    assert "200 test tasks can confirm a difference of about 12 points" in dry(colours(test=200))
    assert "4 test tasks are too few" in dry(colours(test=4))
    assert "may not cover even the baseline" in dry(colours(), budget_calls=3)
    assert "temperature 0" in caplog.text
    tasks = environment("live", tasks="train=[1], dev=[2, 3], test=[4, 5], replayable=False")
    assert "cannot be replayed" in dry(tasks)
    assert not provider.requests


@pytest.mark.slow
def test_the_control_votes_and_costs_what_the_search_did(search, provider):
    asked = Counter()

    def policy(request):  # the baseline is wrong only in its first attempt at each task
        asked[request.text] += 1
        return colour_of(request) if "OBEY" in request.text or asked[request.text] > 1 else "pink"

    provider.policy = policy
    plain = search("say('OBEY')", train_all=True, train_size=8)
    result = search(control="resample", train_size=8)
    control = result.control
    assert (result.verdict, control.chosen_by, control.score.mean) == ("improved", "vote", 1)
    assert (control.gain.mean, control.gain.verdict, control.varied) == (0, "inconclusive", 12)
    rival = plain.cost_usd - 12 * plain.baseline.test_episode.usd
    assert 12 * control.usd == pytest.approx(rival, rel=0.15)
    assert result.model_calls == plain.model_calls + 12 * (control.attempts - 1)
    assert (result.test_looks, search(control="resample", train_size=8).control) == (1, control)


@pytest.mark.slow
@pytest.mark.parametrize(("judge", "score"), [("win", 1), ("lose", 0)])
def test_the_judge_chooses_and_never_the_grader(search, provider, judge, score):
    tasks = environment("game", tasks="train=[1], dev=[2, 3], test=[4, 5]")
    asked = Counter()

    def policy(request):
        if "<attempt_B>" in request.text:
            assert not re.search("score|done|finished", request.text)
            return "B" if f"> {judge}" in request.text.partition("<attempt_B>")[2] else "A"
        asked[request.text] += 1
        wins = "OBEY" in request.text or asked[request.text] == 2
        return script("win" if wins else "lose", "finish")(request)

    provider.policy = policy
    given = {"harness": "react", "tasks": tasks, "control": "resample", "concurrency": 1}
    control = search("say('OBEY')", **given).control
    assert (control.chosen_by, control.score.mean, control.undecided) == ("judge", score, 0)


@pytest.mark.slow
def test_a_search_against_two_models_prefers_what_suits_both(search, provider):
    def policy(request):
        suits = "both" in request.text or ("one" in request.text and request.model == "gpt-5")
        return colour_of(request) if suits else "pink"

    provider.policy = policy
    given = {"harness": knobs("x", "one", "both"), "proposer": "knobs", "iterations": 2, "risk": 0}
    result = search(also_model=["openai/gpt-4o"], **given)
    assert [c.dev.score.mean for c in api.log("s").candidates] == [0, 0.5, 1]
    assert {name: gain.mean for name, gain in result.model_gains.items()} == {
        MODEL: 1,
        "openai/gpt-4o": 1,
    }
    on_test = Counter((r.model, r.text) for r in provider.requests if "test item" in r.text)
    assert (len(on_test), max(on_test.values())) == (2 * 2 * 12, 1)
    with pytest.raises(InputError, match="--also-model has changed"):
        search(**given)
    with pytest.raises(InputError, match="names a model twice"):
        search(also_model=[MODEL], **given)


@pytest.mark.slow
@pytest.mark.parametrize("evidence", ["scores", "summaries", "traces"])
def test_the_proposer_sees_only_the_evidence_that_was_chosen(search, provider, evidence):
    obey = provider.policy
    provider.policy = lambda r: "It said pink." if "Summarise" in r.text else obey(r)
    code = "say('OBEY' + ' x' * n); shutil.copytree('.', notes / f'seen{n}')"
    search(code, harness="few-shot", iterations=2, evidence=evidence)
    seen = "".join(path.read_text() for path in Path("notes/seen2").rglob("*") if path.is_file())
    assert ("train item" in seen) == (evidence == "traces")
    assert seen.count("It said pink.") == 6 * (evidence == "summaries")
    assert sum("Summarise" in r.text for r in provider.requests) == 6 * (evidence == "summaries")


@pytest.mark.slow
def test_the_proposer_is_told_of_predictions_confounds_and_untouched_parts(search, provider):
    provider.policy = lambda request: "pink" if "HARM" in request.text else colour_of(request)
    code = (
        KEEP_TASK
        + """
say(f"HARM {n}")
if n == 2:
    open("candidate/turn.md.j2", "a").write("More")
Path("HYPOTHESIS.md").write_text(f"Idea {n}\\n\\nPrediction: up by {n} | or\\nso.\\n\\nEnd.")
"""
    )
    search(code, iterations=4)
    second, third, fourth = (Path(f"notes/task{n}.md").read_text() for n in (2, 3, 4))
    assert (
        "| up by 1 / or so. | lost to candidate 0 (better on 0 of 6 episodes, worse on 6)" in second
    )
    assert "confounded" not in second
    assert "Candidate 2 is confounded: it changed system.md.j2 and turn.md.j2" in third
    assert "They all changed system.md.j2." in third
    assert "stalled" not in third
    (untouched,) = re.findall("No candidate has touched: (.*)", fourth)
    assert "checks.py" in untouched and "[examples]" in untouched and ".j2" not in untouched


@pytest.mark.slow
def test_a_loser_that_is_best_on_some_train_tasks_is_offered_for_a_merge(search, provider):
    def policy(request):
        right = ("RED" in request.text) == (colour_of(request) == "red")
        return colour_of(request) if right else "pink"

    provider.policy = policy
    code = "say('RED' * n); n == 2 and Path('HYPOTHESIS.md').write_text('Both\\nParents: 0 and 1')"
    result = search(KEEP_TASK + code, iterations=2, train_all=True)
    assert re.search(
        r"Candidate 1 did better than the leader on 00\d", Path("notes/task2.md").read_text()
    )
    assert len(git("-C", result.repository, "log", "-1", "--format=%P", "mh/s/2").split()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("knobs --risk 0.7", "--risk must be from 0 to 0.5"),
        ("knobs --risk nan", "--risk must be from 0 to 0.5"),
        ("knobs --control resampel", "Did you mean 'resample'"),
        ("knobs --evidence scores", "no meaning"),
        ("manual --proposals 2", "one proposal at a time"),
    ],
)
def test_bad_strategies_are_refused(provider, arguments, cause):
    given = "search", "zero-shot", "--tasks", colours(), "--model", MODEL, "--proposer"
    done = cli(*given, *arguments.split())
    assert (done.returncode, provider.requests) == (2, [])
    assert cause in done.stderr


@pytest.mark.slow
def test_the_strategy_can_come_from_the_settings_file(provider):
    provider.policy = colour_of
    settings = (
        f"model = '{MODEL}'\n[search]\nproposer = 'knobs'\niterations = 0\ncheapest_within = 5"
    )
    Path("metaharness.toml").write_text(settings)
    done = cli("search", "zero-shot", "--tasks", colours(), "--json")
    assert json.loads(done.stdout)["margin"] == 0.05


@pytest.mark.slow
def test_a_baseline_cut_off_while_it_learns_plays_no_dev_without_its_memory(search, provider):
    provider.policy = lambda r: colour_of(r) if "train item" in r.text else "pink"
    given = {"harness": "few-shot", "iterations": 0, "max_reply_tokens": 9, "concurrency": 1}
    assert search(budget_tokens=700, **given).stop_reason == "budget"
    assert not any("dev item" in request.text for request in provider.requests)
    assert search(**given).baseline.dev_score == 1


@pytest.mark.slow
def test_an_earlier_verdict_and_control_do_not_count_as_searching(search):
    code = "say('OBEY' + ' x' * n)"
    search(code, control="resample")
    longer = search(code, iterations=2, control="resample")
    assert longer.control == search(code, iterations=2, control="resample", name="t").control


@pytest.mark.slow
def test_a_candidate_that_was_withdrawn_stays_so_once_another_round_has_run(search, provider):
    step = "assert not (action == 'win' and __import__('os').path.exists('broken'))"
    tasks = environment("game", tasks="train=[1], dev=[2, 3], test=[4, 5]", step=step)
    provider.policy = lambda r: script("win" if "N1" in r.text and "game 1" not in r.text else "x")(
        r
    )
    Path("broken").touch()
    first = search("say(f'N{n}')", harness="react", tasks=tasks, iterations=2)
    Path("broken").unlink()
    assert search(harness="react", tasks=tasks, iterations=2) == first
    assert [status for status, _, _ in records("s")] == ["ranked", "partial", "ranked"]


@pytest.mark.slow
def test_a_gain_over_its_parent_is_no_regression_though_a_sibling_did_better(search, provider):
    provider.policy = by_skill
    code = KEEP_TASK + "say(f'skill{[100, 60, 61, 1][n - 1]}')"
    start = harness("zero-shot", system_md_j2="skill0")
    search(code, harness=start, tasks=colours(dev=20), iterations=4, proposals=3)
    assert "did worse" not in Path("notes/task4.md").read_text()
