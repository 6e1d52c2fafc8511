"""Today's frontier models, on every route, against mocks that enforce their rules."""

import json
import re
import shlex
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest

from metaharness import api
from metaharness.api import InputError
from metaharness.harness.sources import shipped
from metaharness.models import ModelTable, families, load_model, retirement
from tests.conftest import ROOT
from tests.mocks import Answer, Call, Failure, Hangup
from tests.scenes import cli, colour_of, colours, edit, environment, harness, run, with_flags

CLAUDE, GPT = families.ANTHROPIC, families.OPENAI
ROUTES = {
    "messages": f'model = "{CLAUDE}"',
    "responses": f'model = "{GPT}"\napi = "responses"',
    "openrouter": f'model = "openai/{CLAUDE}"\nprice = {{ input = 2, output = 10, cached = 0.1 }}',
    "litellm": f'model = "litellm/{CLAUDE}"',
}
CLAUDES = "messages", "openrouter", "litellm"
LONG = "Some background that makes a prompt long enough to be cached. " * 100


@pytest.fixture
def table(provider, need):
    def write(route, more=""):
        need(route != "litellm" or find_spec("litellm"), "pip install '.[litellm]'")
        Path("metaharness.toml").write_text(f"[models.m]\n{ROUTES[route]}\n{more}")
        return "m"

    return write


def playing(request):
    """A function of the request alone, in each role of the README's commands."""
    if "submit" in request.tools:
        turn = sum(role == "assistant" for role, _ in request.messages)
        if turn < 24:  # enough pages to pass the proposer's room
            return Call(
                "read", {"path": f"history/0/train/{turn % 3 + 1:03}.jsonl", "offset": turn}
            )
        change = {"path": "candidate/system.md.j2", "old": "Turns are limited.", "new": "FINISH."}
        return (
            Call("edit", change) if turn == 24 else Call("submit", {"hypothesis": "Finish early"})
        )
    return f"<action>{'finish' if 'FINISH' in request.text else 'look'}</action>"


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_the_readme_s_commands_run_through_a_compaction_and_read_the_cache(provider, table, route):
    provider.policy, model = playing, table(route)
    block = (ROOT / "README.md").read_text().split("\nM=")[1].partition("\n")[2].split("```")[0]
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]
    assert {line[1] for line in lines if line} >= {"eval", "search", "diff", "ablate", "promote"}
    for line in (line for line in lines if line and line[1] != "view"):
        smaller = " --limit 3 --max-turns 20" * (line[1] in ("eval", "search"))
        sizes = " --iterations 1 --dev-size 3 --test-size 3 --repeats 1"
        smaller += sizes * (line[1] == "search")
        given = shlex.join(model if word in ("$M", GPT) else word for word in line[1:])
        done = cli(*shlex.split(with_flags(given, smaller)))
        assert done.returncode == 0, done.stderr + done.stdout
    result = api.log("first").result
    assert (result.best.number, result.invalid, result.caveats) == (1, 0, ())
    asked = [request for request in provider.requests if "submit" in request.tools]
    assert len(asked) == 26 and "dropped to save room" in asked[-1].text
    assert all(request.body["stream"] for request in asked)
    assert result.cached_tokens > result.input_tokens / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name, path in shipped().items() if "<think>" in (path / "system.md.j2").read_text()],
)
def test_a_model_that_reasons_is_asked_for_its_action_alone(provider, name):
    provider.policy = lambda request: "<action>win</action>"
    for model, asked in {CLAUDE: False, GPT: False, "openai/gpt-4o": True}.items():
        assert run(name, environment("game"), model).score == 1
        prompt = provider.requests[-1].text
        assert ("<think>" in prompt, "<action>" in prompt) == (asked, True)


@pytest.mark.parametrize(
    ("model", "settings", "reasons"),
    [
        ("litellm/bedrock/us.anthropic.claude-opus-5-5-v1:0", {}, True),
        ("anthropic/claude-haiku-4-5-20251001", {}, False),
        ("anthropic/claude-3-5-sonnet-20241022", {}, False),
        ("anthropic/claude-haiku-4-5", {"extra": {"thinking": {"type": "enabled"}}}, True),
        (CLAUDE, {"extra": {"thinking": {"type": "disabled"}}}, True),
        (GPT, {"reasoning_effort": "none"}, False),
        ("openai/gpt-5.4", {}, False),
        ("openai/gpt-5.4", {"reasoning_effort": "low"}, True),
        ("openai/gpt-35-turbo", {}, False),
        ("openai/Qwen/Qwen3-8B", {}, True),
        ("openai/Qwen/Qwen3-4B-Instruct-2507", {}, False),
        ("openai/in-house", {}, False),
        ("openai/in-house", {"reasons": True}, True),
    ],
)
def test_which_models_reason(model, settings, reasons):
    assert families.reasons(ModelTable(model, **settings)) is reasons


@pytest.mark.slow
@pytest.mark.parametrize("route", CLAUDES)
def test_a_run_whose_first_episodes_are_declined_stops_and_names_the_category(
    provider, table, route
):
    folder = harness(turn_md_j2="Fill in <think> before you act. {{ goal }}")
    done = cli(
        "eval", folder, "--tasks", "household", "--limit", 40, "--model", table(route), "--json"
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["stop_reason"], result["score"]) == (1, "refused", None)
    assert len(provider.requests) == result["measurement"]["stops"]["refused"] < 16
    assert "reasoning_extraction" in result["stop_detail"] or route == "openrouter"


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "how",
    [Answer("No.", finish="refusal"), Failure(400, "invalid_request_error", code="bio_policy")],
)
def test_one_refusal_ends_its_episode_and_counts_against_the_score(provider, table, route, how):
    provider.policy = lambda request: how if "item 0 " in request.text else colour_of(request)
    result = run("zero-shot", colours(), table(route))
    assert (result.stop_reason, result.score, len(provider.requests)) == ("complete", 5 / 6, 6)
    assert result.measurement.stops == {"done": 5, "refused": 1}


@pytest.mark.slow
def test_a_search_stops_when_its_baseline_or_its_proposer_is_declined(provider):
    def search(name):
        return api.search("zero-shot", colours(dev=30), CLAUDE, CLAUDE, name=name)

    provider.policy = lambda request: Answer(finish="refusal", category="cyber")
    assert "category is cyber" in search("a").stop_detail and len(provider.requests) < 16
    provider.policy = lambda r: (
        Answer(finish="refusal", category="frontier_llm") if r.tools else "red"
    )
    result = search("b")
    assert (result.stop_reason, sum(bool(r.tools) for r in provider.requests)) == ("refused", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "reply", "cause"),
    [
        ("react", "I would look around.", "held an action. The last was 'I would look around.'"),
        ("zero-shot", "A lovely shade.", "was a label. The last was 'A lovely shade.'"),
        (
            "zero-shot",
            Failure(400, "invalid_request_error", message="Bad role."),
            "drew a 400.*Bad role",
        ),
    ],
)
def test_a_run_that_fails_in_one_way_stops_early_and_says_why(provider, start, reply, cause):
    provider.policy = lambda request: "OK" if "Reply with OK" in request.text else reply
    tasks = "household" if start == "react" else colours(dev=120)
    result = run(start, tasks, max_turns=2)
    assert result.stop_reason == "errored" and re.search(cause, result.stop_detail)
    assert result.attempted < 25
    if isinstance(reply, str):
        assert run(start, tasks, max_turns=2).scored == 120


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["insufficient_system_resource", "error", "network_error"])
@pytest.mark.parametrize("model", ["openai/deepseek-chat", "litellm/openai/gpt-4o"])
def test_a_finish_reason_that_reports_the_provider_s_failure_is_errored(
    provider, need, model, reason
):
    need("litellm" not in model or find_spec("litellm"), "pip install '.[litellm]'")
    provider.policy = lambda request: Answer("re", finish=reason)
    result = run("zero-shot", colours(), model, limit=1, retries=0)
    assert result.errored == 1 and reason in result.stop_detail


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("actions", ["text", "native"])
def test_a_sliding_conversation_goes_on_and_resumes(provider, table, route, actions):
    def policy(request):
        turn = int(re.findall(r"This is turn (\d+)", request.text)[-1])
        command = "win" if turn == 6 else f"look {turn}"
        return Call("act", {"command": command}) if request.tools else f"<action>{command}</action>"

    settings = (
        f'format = 1\nactions.format = "{actions}"\n[context]\npolicy = "conversation"\nhistory = 3'
    )
    folder, provider.policy = harness(harness_toml=settings), policy
    edit("h/system.md.j2", "Turns are limited.", LONG)
    arguments = folder, environment("game"), table(route)
    assert run(*arguments, budget_calls=3).stop_reason == "budget"
    result = run(*arguments)
    assert (result.score, len(provider.requests)) == (1, 6)
    assert result.cached_tokens > 5 * len(LONG) / 4
    signed = [json.dumps(request.body).count('"signature"') for request in provider.requests]
    if route == "messages" or (route in CLAUDES and actions == "native"):
        assert signed == [0, 1, 2, 3, 0, 0]  # each goes back until the window moves


@pytest.mark.slow
def test_a_gateway_that_needs_the_responses_api_is_named(provider):
    folder = harness(harness_toml='format = 1\nactions.format = "native"')
    result = run(folder, environment("game"), GPT)
    assert result.stop_reason == "refused" and 'Set `api = "responses"`' in result.stop_detail
    provider.rejected.clear()


def test_a_server_that_takes_no_marks_or_no_stream_is_adapted_to(provider, table):
    def policy(request):
        for name in {"prompt_cache_options", "stream"} & request.body.keys():
            return Failure(400, "invalid_request_error", code="unsupported_parameter", param=name)
        return colour_of(request)

    provider.policy = policy
    assert (
        run("zero-shot", colours(), table("responses", "max_tokens = 30000"), concurrency=1).score
        == 1
    )
    assert len(provider.requests) == 6 + 2


@pytest.mark.slow
@pytest.mark.parametrize("route", ["responses", "openrouter", "litellm"])
def test_a_stream_that_is_cut_short_is_no_reply(provider, table, route):

    provider.policy = lambda request: Hangup()
    assert (
        run("zero-shot", colours(), table(route, "max_tokens = 30000"), limit=1, retries=0).errored
        == 1
    )


def test_the_probe_after_a_400_is_valid_with_a_thinking_budget(provider, table):
    budget = 'extra = { thinking = { type = "enabled", budget_tokens = 10000 } }'
    Path("metaharness.toml").write_text(
        f'[models.m]\nmodel = "anthropic/claude-haiku-4-5"\n{budget}'
    )
    provider.policy = lambda r: Failure(400, "invalid_request_error") if r.number == 0 else "red"
    assert run("zero-shot", colours(), "m", limit=1).scored == 1
    assert "Reply with OK" in provider.requests[1].text
    with pytest.raises(InputError, match="thinking budget of 10,000 tokens"):
        run("zero-shot", colours(), "m", max_reply_tokens=4000)


@pytest.mark.slow
def test_the_proposer_s_table_raises_its_reply_limit(provider, table):
    provider.policy = lambda request: "red"
    arguments = "zero-shot", colours(), CLAUDE, table("messages", "max_tokens = 64000")
    api.search(*arguments, strategy=api.Strategy(iterations=1))
    assert {request.max_tokens for request in provider.requests if request.tools} == {64000}


@pytest.mark.slow
def test_an_estimate_allows_for_reasoning_and_for_the_proposer(provider):
    plain, reasoning = (
        api.estimate_eval("zero-shot", colours(), m) for m in ("openai/gpt-4o", GPT)
    )
    assert reasoning.tokens - plain.tokens == 6 * 1000
    whole = api.Strategy(risk=0)  # or the proposer's price would change the episodes too
    alone, proposed = (
        api.estimate_search("zero-shot", colours(), GPT, proposer, strategy=whole)
        for proposer in ("manual", CLAUDE)
    )
    assert proposed.model_calls - alone.model_calls == 10 * 20
    assert proposed.cost_usd - alone.cost_usd == pytest.approx(200 * (0.0045 + 0.0125 + 0.015))


@pytest.mark.slow
def test_a_dry_run_prints_one_whole_prompt_and_its_label(provider):
    provider.policy, tasks = colour_of, colours(train=0, dev=1)
    Path("colours/train.jsonl").unlink()
    printed = cli("eval", "zero-shot", "--tasks", tasks, "--model", GPT, "--dry-run").stdout
    assert not provider.requests
    run("zero-shot", tasks, GPT)
    assert all(f"[{role}]\n{text}\n" in printed for role, text in provider.requests[0].messages)
    assert "is not shown]\nred\n" in printed


def test_the_docs_name_only_the_models_that_the_code_lists_and_those_are_priced(provider):
    listed = families.OPENAI, families.ANTHROPIC, *families.OTHERS
    assert all(
        load_model(name).price for name in listed if "litellm" not in name or find_spec("litellm")
    )
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.*[yl]")]
    named = {name for path in paths for name in retirement.NAME.findall(path.read_text())}
    assert named and named <= {name.rpartition("/")[2] for name in listed}


def test_a_retired_model_is_found_by_its_date(need, project):
    days = {"gpt-5": date(2026, 12, 11), "gemini/gemini-2.5-pro": date(2026, 12, 1)}
    text = "openai/gpt-5. Or litellm/gemini/gemini-2.5-pro, or gpt-5.6"
    assert [*retirement.retired(text, days, date(2026, 12, 5))] == [
        "gemini-2.5-pro was retired on 2026-12-01."
    ]
    assert len([*retirement.retired(text, days, date(2026, 12, 11))]) == 2
    need(find_spec("litellm"), "pip install '.[litellm]'")
    gone = next(
        n
        for n, day in retirement.last_days().items()
        if day < date(2026, 12, 1) and retirement.NAME.fullmatch(n)
    )
    (check,) = (each for each in api.doctor(model=gone) if each.name == "retired models")
    assert not check.ok and f"{gone} was retired on" in check.detail


@pytest.mark.slow
@pytest.mark.parametrize(("model", "calls"), [(GPT, 0), (CLAUDE, 4)])
def test_a_run_of_the_first_release_keeps_its_prompts_unless_they_were_declined(
    provider, model, calls
):
    provider.policy, tasks = lambda request: "<action>win</action>", environment("game")
    Path("metaharness.toml").write_text(f'[models.m]\nmodel = "{model}"\nreasons = false')
    run("react", tasks, "m", out="run", repeats=4, budget_calls=2)
    edit("metaharness.toml", "reasons = false", "")
    manifest = json.loads(Path("run/run.json").read_text())
    del manifest["heeds_reasoning"]
    for each in (manifest["settings"]["model"], *manifest["settings"]["role"].values()):
        del each["reasons"]
    Path("run/run.json").write_text(json.dumps(manifest))
    assert run("react", tasks, "m", out="run", repeats=4).score == 1
    assert sum("<think>" not in request.text for request in provider.requests) == calls


@pytest.mark.parametrize(("judge", "asked"), [(CLAUDE, False), ("openai/gpt-4o", True)])
def test_a_judge_that_reasons_is_asked_for_its_grade_alone(provider, judge, asked):
    provider.policy = lambda request: "Score: 1" if "rubric" in request.text else "red"
    own = {"grader": "judge", "rubric": "Be right.", "role": [f"grader={judge}"]}
    assert run("zero-shot", colours(), **own).score == 1
    assert any("Reason briefly" in request.text for request in provider.requests) == asked
