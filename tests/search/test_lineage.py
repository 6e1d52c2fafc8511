# ruff: noqa: E501
"""A team shares searches as tags, and one search goes on from another."""

import re
from pathlib import Path

import pytest

from metaharness import api
from metaharness.api import InputError
from metaharness.core.paths import portable
from metaharness.search import loop
from tests.scenes import MODEL, colour_of, colours, edit, git, harness, write_rows


@pytest.fixture
def search(provider):
    """`search(name, baseline, *lines)` proposes each line. It gives what the last proposer saw."""
    provider.policy = lambda request: colour_of(request) if "OBEY" in request.text else "pink"
    git("init", "--initial-branch=main"), harness("zero-shot", "agent"), colours(3, 6, 9)
    git("add", "."), git("commit", "-m", "Ours")

    def start(name, baseline, *lines, tasks="classify:colours", **options):
        seen = {}

        def propose(request):
            seen.update({p.name: p.read_text() for p in request.workspace.glob("*.md")})
            with (request.candidate / "system.md.j2").open("a") as file:
                print(line := lines[request.number - 1], file=file)
            return f"Say {line}\n\nDiagnosis: that of {name}, in train item 0 is red."

        strategy, options = (
            api.Strategy(iterations=len(lines)),
            api.Options(train_size=1, **options),
        )
        api.search(baseline, tasks, MODEL, propose, options, strategy, name=name)
        return seen

    return start


def subjects(revision):
    return git("log", "--format=%s", revision).splitlines()


@pytest.mark.slow
def test_a_clone_reads_a_search_from_its_tags_whatever_folder_has_its_name(
    search, project, monkeypatch, tmp_path_factory
):
    out, clone = tmp_path_factory.mktemp("outside"), tmp_path_factory.mktemp("clone")
    search(
        "agent",
        str(project / "agent"),
        "OBEY",
        tasks=f"classify:{project}/colours",
        out=out,
        seed=7,
    )
    about = f"Models: {MODEL}\nTasks: classify:colours\nSeed: 7\nBaseline: {git('rev-parse', 'HEAD')}:agent\n"
    for tag in (git("cat-file", "tag", f"mh/agent/{number}") for number in (0, 1)):
        assert about in tag and project.parent.name not in tag and str(out.parent) not in tag
    assert api.report("agent", "own.html").traces > 0

    git("clone", ".", str(clone)), monkeypatch.chdir(clone)
    Path("agent/run.json").write_text("[]")
    assert api.log("agent").conditions.seed == 7 and "+OBEY" in api.diff("agent").patch
    api.report("agent", "s.md"), api.report("agent", "s.html")
    summary = Path("s.md").read_text()
    assert "is better than the baseline" in summary and "+OBEY" in summary and "Seed: 7" in summary
    assert f"Spent: {api.log('agent').result.model_calls} calls" in summary
    with pytest.raises(InputError, match="Only the tags"):
        api.export("agent", "s.csv")


@pytest.mark.slow
def test_a_search_from_a_winner_continues_its_lineage(search):
    assert "EARLIER.md" not in search("a", "agent", "Try.", "OBEY")
    seen = search("b", "mh/a/2", "More.")
    assert subjects("mh/b/1") == ["Say More.", "Baseline: 2", "Say OBEY", "Baseline: agent"]
    assert re.search(
        r"\| a/1 \| Say Try\. \|.*\| no \|\n\| a/2 \| Say OBEY \|.*100.0% on dev.*\| yes \|",
        seen["TASK.md"],
    )
    assert "that of a" in seen["EARLIER.md"] and "test" not in seen["EARLIER.md"]

    # The first search was never merged, so the branch brings both changes.
    api.promote("b/1", branch="both")
    assert git("show", "both:agent/system.md.j2").endswith("OBEY\nMore.")
    assert "a/2: Say OBEY" in git("log", "-1", "both")
    assert "| a/2 |" in search("c", "both:agent", "Other.")["TASK.md"]
    assert subjects("mh/c/0")[1] == "Say More."

    git("merge", "both"), edit("agent/system.md.j2", "More.", "By hand.")
    assert "| b/1 |" in search("d", "agent", "Last.")["TASK.md"]


@pytest.mark.slow
def test_an_earlier_search_cannot_show_what_is_now_held_out(search):
    search("a", "agent", "Try.")
    api.promote("a/1", "agent")
    search("b", "agent", "OBEY")
    assert api.log("b").candidates[0].origin.exposed == "a/1"  # a function is not confined

    rows = [{"text": f"new item {n} is red", "label": "red"} for n in range(9)]
    quoted = {"text": "train item 0 is red", "label": "blue"}
    for split, own in {"train": rows[:3], "dev": rows[3:6], "test": [*rows[6:], quoted]}.items():
        write_rows(f"other/{split}.jsonl", own)
    assert "EARLIER.md" not in search("c", "agent", "OBEY", tasks="classify:other")
    origin = api.log("c").candidates[0].origin
    assert (origin.continues, origin.exposed) == ("mh/a/1", "")


@pytest.mark.slow
def test_a_search_that_began_with_no_origin_gains_none_on_a_resume(search, monkeypatch):
    """As the first release began one. Its proposer must read what it read then."""
    search("a", "agent", "OBEY")
    with monkeypatch.context() as patch:
        patch.setattr(
            loop, "_begin", lambda run, plan, to: to.add_baseline("Old", plan.baseline, None)
        )
        search("b", "mh/a/1", "More.")
    assert "Earlier searches" not in search("b", "mh/a/1", "More.", "Again.")["TASK.md"]
    assert subjects("mh/b/0") == ["Old"]


@pytest.mark.parametrize(
    ("name", "shared"),
    [
        ("openai/gpt-5", "openai/gpt-5"),
        ("classify:/repo/data/rows.csv", "classify:data/rows.csv"),
        ("python:/home/my self/env.py:tasks", "python:…/env.py:tasks"),
        ("local//home/me/weights/", "local/…/weights"),
        ("model local//home/me/weights", "model local/…/weights"),
        ("qa:/home/repo/rows.csv", "qa:…/rows.csv"),
        ("qa:https://me:word@host/rows.csv", "qa:https://host/rows.csv"),
    ],
)
def test_a_shared_name_has_no_absolute_path_or_login(name, shared):
    assert portable(name, Path("/repo")) == shared
