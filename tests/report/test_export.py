import csv
import json
import subprocess
from pathlib import Path

import pytest
from pyarrow.parquet import read_table

from metaharness import api
from metaharness.api import InputError
from tests.mocks import Call, Failure
from tests.scenes import (
    MODEL,
    cli,
    colour_of,
    colours,
    edit,
    environment,
    git,
    harness,
    run,
    script,
)

VALIDATE = """
import sys
from harbor.models.trajectories import Trajectory
for path in sys.argv[1:]: print(len(Trajectory.model_validate_json(open(path).read()).steps))
"""


@pytest.mark.slow
def test_a_table_has_a_row_an_episode_and_adds_up_to_the_result(provider):
    provider.policy = lambda request: "red"
    result = run("zero-shot", colours(), out="traces/e")
    assert json.loads(cli("export", "e", "--out", "e.parquet", "--json").stdout)["episodes"] == 6
    api.export("traces", "e.csv")
    typed = read_table("e.parquet").to_pylist()
    assert sum(row["score"] for row in typed) / 6 == result.score
    assert sum(row["usd"] for row in typed) == pytest.approx(result.cost_usd)
    assert {(row["answer"], row["label"]) for row in typed if row["score"]} == {("red", "red")}
    with Path("e.csv").open(encoding="utf-8-sig") as file:
        assert [(row["task"], float(row["usd"])) for row in csv.DictReader(file)] == [
            (row["task"], row["usd"]) for row in typed
        ]


@pytest.mark.parametrize("answer", ["=1+1", "@SUM(A1)", "-2+3", '+é,"x"\n=y'])
def test_an_answer_is_no_formula_in_a_spreadsheet(provider, answer):
    provider.policy = lambda request: f"<action>{answer}</action>"
    run("zero-shot", colours(), limit=1, out="traces/e")
    api.export("e", "e.csv")
    api.export("e", "e.parquet")
    with Path("e.csv").open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["answer"] == f"'{answer}"
    assert read_table("e.parquet")["answer"].to_pylist() == [answer]


def test_damage_is_read_afresh_and_stops_nothing(provider, caplog):
    provider.policy = colour_of
    for name in "ab":
        run("zero-shot", colours(), out=f"traces/{name}")
    api.export("traces", "e.csv")
    edit(next(Path("traces/a").glob("episodes/dev/*")), '"reply"', "reply")
    Path("traces/b/run.json").write_text("")
    assert api.export("traces", "e.csv").episodes == 6
    assert Path("e.csv").read_text().count('"damaged"') == 1 and "Left out a run" in caplog.text
    assert api.export("traces", "atif", format="atif").episodes == 5


@pytest.mark.slow
def test_a_search_is_found_by_the_name_that_it_was_given(provider):
    provider.policy = colour_of
    git("init")
    strategy = api.Strategy(iterations=0)
    result = api.search("zero-shot", colours(), MODEL, "knobs", strategy=strategy)
    assert result.name != Path(result.run_dir).name
    api.export(result.name, "named.csv")
    api.export(result.run_dir, "folder.csv")
    assert Path("named.csv").read_text() == Path("folder.csv").read_text()
    assert "is its baseline" in cli("diff", result.name).stderr


def test_what_cannot_be_exported_is_named(provider):
    provider.policy = colour_of
    run("zero-shot", colours(), out="traces/e")
    with pytest.raises(InputError, match="Name the --format"):
        api.export("e", "e.xlsx")
    with pytest.raises(InputError, match="no test episode"):
        api.export("e", "e.csv", split="test")
    with pytest.raises(InputError, match="f is no run, and no folder"):
        api.export("f", "e.csv")


@pytest.fixture
def trajectories(provider):
    """Of text actions, of tool calls, of an errored episode and of one that the budget cut."""
    games = environment("games")
    provider.policy = script("commit Win", "look", "win")
    run("bpe", games, out="traces/1")
    run("bpe", games, out="traces/4", budget_calls=1)
    edit(f"{harness('bpe')}/harness.toml", 'format = "text"', 'format = "native"')
    calls = [Call("commit", {"subgoal": "Win"}), Call("act", {"command": "look"})]
    provider.policy = script(calls, None, Call("act", {"command": "win"}))
    run("h", games, out="traces/2")
    provider.policy = lambda request: Failure(500)
    run("react", games, out="traces/3", retries=0)
    assert api.export("traces", "atif", format="atif").episodes == 4
    return sorted(Path("atif").rglob("*.json"))


@pytest.mark.slow
def test_a_trajectory_holds_each_action_its_result_and_the_cost(trajectories):
    text, native, *_ = (json.loads(path.read_text()) for path in trajectories)
    assert [step["source"] for step in text["steps"]] == ["system", "user", *["agent"] * 3]
    assert text["steps"][-1]["observation"]["results"][0]["content"] == "You did win."
    assert text["final_metrics"]["total_cost_usd"] == pytest.approx(text["extra"]["outcome"]["usd"])
    called = [[call["function_name"] for call in s["tool_calls"]] for s in native["steps"][2:]]
    assert called == [["commit", "act"], ["act"]]  # a step for each reply


@pytest.mark.slow
def test_harbor_s_own_models_validate_our_trajectories(trajectories, data):
    command = [data("HARBOR_PYTHON"), "-c", VALIDATE, *trajectories]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["5", "4", "3", "4"], done.stderr
