import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from metaharness import api
from metaharness.commands.demo import SIZES, write_requests
from tests.scenes import MODEL, cli, colour_of, colours, environment, git, write_rows

pytestmark = pytest.mark.usefixtures("project")


def test_help_opens_no_socket_and_imports_no_model_library():
    code = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print("SOCKET"))
import metaharness.cli
try:
    metaharness.cli.main()
finally:
    heavy = {"openai", "anthropic", "litellm", "torch", "transformers", "numpy", "git", "jinja2"}
    print("Imported:", sorted(heavy & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert "search" in done.stdout
    assert "SOCKET" not in done.stdout
    assert "Imported: []" in done.stdout


@pytest.mark.slow
def test_json_is_all_that_standard_output_holds(provider):
    provider.policy = lambda request: "<action>win</action>"
    tasks = environment("game", step="print('Noise from the environment')")
    done = cli("eval", "react", "--tasks", tasks, "--model", MODEL, "--json")
    result = json.loads(done.stdout)
    assert (result["attempted"], result["scored"], result["errored"], result["score"]) == (
        1,
        1,
        0,
        1,
    )
    assert result["measurement"]["cut"] == 0  # a default is printed too
    contract = {
        "ci_low",
        "ci_high",
        "model_calls",
        "input_tokens",
        "output_tokens",
        "cached_tokens",
    }
    assert contract | {"reasoning_tokens", "cost_usd", "stop_reason", "run_dir"} <= result.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval zeroshot --tasks household --model openai/x", "Did you mean 'zero-shot'"),
        ("eval react --tasks classify:gone --model openai/x", "no file or folder gone"),
        ("eval react --tasks household --model openai/x --split tset", "Did you mean 'test'"),
        ("eval react --tasks household --model openai/x --repeats 0", "--repeats must be 1"),
        ("eval react --tasks household --model openai/x --budget-usd 1", "No price is known"),
        ("eval react --tasks household --model anthropic/x", "ANTHROPIC_API_KEY"),
        ("search react --tasks household --model openai/x --proposer knobs --name a/b", "--name"),
        ("search react --tasks household --model openai/x --proposer knobs --repository no", "git"),
        ("diff nowhere", "no run, search or"),
    ],
)
def test_bad_input_is_one_message_and_status_two(provider, monkeypatch, arguments, cause):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    done = cli(*arguments.split())
    assert (done.returncode, done.stdout, provider.requests) == (2, "", [])
    assert done.stderr.count("Error:") == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_options_come_from_the_settings_file_and_flags_win(provider):
    settings = (
        f'tasks = "{colours()}"\nmodel = "{MODEL}"\nlimit = 5\n[eval]\nlimit = 2\nrepeats = 3'
    )
    Path("metaharness.toml").write_text(settings)
    assert json.loads(cli("eval", "zero-shot", "--repeats", 2, "--json").stdout)["scored"] == 4
    Path("metaharness.toml").write_text(settings.replace("repeats", "repeat"))
    assert "line 6: unknown key 'repeat'. Did you mean 'repeats'" in cli("eval", "zero-shot").stderr


@pytest.mark.slow
def test_from_init_through_search_to_promote(provider):
    def policy(request):
        return colour_of(request) if "train item" in request.text else "[red]\x1b[2J"

    provider.policy = policy
    assert cli("init", "mine", "--from", "zero-shot").returncode == 0
    common = "--tasks", colours(), "--model", MODEL
    search = "search", "mine", *common, "--proposer", "knobs", "--iterations", 1, "--out", "s"
    assert "Verdict: improved" in cli(*search).stdout
    result = json.loads(cli(*search, "--json").stdout)
    assert {"commit", "dev_score", "test_score"} <= result["best"].keys() & result[
        "baseline"
    ].keys()
    assert "Set examples.count to 3" in cli("log", "s").stdout
    assert "test: 100.0%" in cli("show", "s/1").stdout
    difference = cli("diff", "s").stdout
    assert all(part in difference for part in ("+count = 3", "+100.0", "6 better, 0 worse"))
    assert "Candidate 1 is better than the baseline." in difference
    parted = cli(*re.search("part: metaharness (.*)", difference)[1].split()).stdout
    assert "[red]\\x1b[2J" in parted  # a model's text stays text
    assert cli("promote", "s", "--to", "best").returncode == 0
    assert "dev: 100.0%" in cli("eval", "best", *common, "--out", "e").stdout
    rows = json.loads(cli("compare", "s/0", "e", "--json").stdout)
    assert rows[1]["gain"]["mean"] == 1


@pytest.mark.slow
def test_play_gives_a_line_for_the_start_and_for_each_action():
    done = cli("play", "--tasks", environment("game"), "--json", input="wait\r\nwin\nignored\n")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["observation"], line["won"]) for line in lines] == [
        ("Win game 1.", False),
        ("You did wait.", False),
        ("You did win.", True),
    ]
    start = json.loads(cli("play", "--tasks", "household", "--json").stdout)
    assert "look" in start["admissible"]


@pytest.mark.slow
def test_doctor_names_what_is_missing(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    checks = {
        check["name"]: check["ok"] for check in json.loads(cli("doctor", "--json").stdout)["checks"]
    }
    assert (checks["git"], checks["OPENAI_API_KEY"]) == (True, False)


@pytest.mark.slow
def test_a_run_goes_by_its_name_in_every_command_and_a_task_by_its_own_id(provider):
    provider.policy = lambda request: "a" if len(request.messages) > 2 else "b"
    rows = [{"id": f"é{'è' * n}", "text": f"Case {n}", "label": "a"} for n in range(30)]
    write_rows("rows.jsonl", rows)
    options, one = api.Options(out="traces/demo/run"), api.Strategy(iterations=1)
    git("init", "traces/demo")
    laid_out = {"name": "demo", "repository": Path("traces/demo")}  # as `demo` has it
    api.search("zero-shot", "classify:rows.jsonl", MODEL, "knobs", options, one, **laid_out)
    api.evaluate("zero-shot", "classify:rows.jsonl", MODEL, api.Options(out="traces/e"))
    for line in "log demo", "log", "show e", "compare demo/0 e", "promote e --to h", "rescore e":
        assert cli(*line.split()).returncode == 0, line
    assert "e is a run of `eval`, and no search" in cli("log", "e").stderr
    for flip in api.diff("demo").flipped[:3]:
        assert flip.goal == f"Case {len(flip.task) - 1}"
        assert f"] {flip.goal}\n" in cli("show", "demo/1", "--task", flip.task).stdout
    assert flip


def test_no_answer_of_the_demo_can_be_copied_from_another_task(project):
    write_requests(project)
    lines = [line for split in SIZES for line in Path(f"{split}.jsonl").read_text().splitlines()]
    assert len({json.loads(line)["label"] for line in lines}) == sum(SIZES.values())


@pytest.mark.slow
def test_the_demo_leaves_a_folder_of_other_files_alone():
    Path(".gitignore").write_text("mine")
    assert "not a demo" in cli("demo", "--out", ".").stderr
    assert Path(".gitignore").read_text() == "mine"


@pytest.mark.slow
def test_one_text_stands_for_a_list_in_the_settings_and_a_score_of_zero_has_a_hint(provider):
    write_rows("rows.jsonl", [{"note": f"Case {n}", "label": "ab"[n % 2]} for n in range(4)])
    Path("metaharness.toml").write_text(f'text_column = "note"\nmodel = "{MODEL}"')
    provider.policy = lambda request: "INFO starting"
    printed = cli("eval", "zero-shot", "--tasks", "classify:rows.jsonl").stdout
    hint = re.search("answered: metaharness (.*)", printed)[1]
    assert "INFO starting" in cli(*hint.split()).stdout
