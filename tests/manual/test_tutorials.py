"""Each tutorial, from its first command to its last, against a mock of the hosted models."""

import shutil
from pathlib import Path

import pytest

from metaharness.sandbox.view import why_unavailable
from tests.conftest import ROOT
from tests.manual import stand_ins
from tests.manual.tutorials import as_printed, follow_tutorial
from tests.scenes import git

pytestmark = pytest.mark.slow


@pytest.fixture
def clone(provider, need, monkeypatch):
    """The working folder is a clone, and git knows who the reader is."""
    need(not why_unavailable(), "needs bubblewrap")
    shutil.copytree(ROOT / "examples", "clone/examples", symlinks=True)
    identity = Path("gitconfig").resolve()
    identity.write_text("[user]\nname = Test\nemail = test@localhost\n[init]\ndefaultBranch = main")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(identity))
    monkeypatch.chdir("clone")


def test_models_are_compared_with_and_without_bpe(provider):
    provider.policy = stand_ins.household
    follow_tutorial("compare.md")
    assert Path("models.html").stat().st_size and Path("my-bpe/memory/experience.json").is_file()


def test_an_agent_s_prompt_is_improved_on_a_branch(provider, clone):
    provider.policy = stand_ins.router
    git("init", "--bare", remote := Path("remote").resolve())
    git("config", "--global", "remote.origin.url", remote)
    follow_tutorial("optimize.md")
    assert git("diff", "--name-only", "main", "better-prompt") == "agent/prompt.txt"
    assert git("-C", remote, "branch") == "better-prompt"
    assert git("status", "--porcelain") == "?? my-harness/"
    assert "chargeback" in Path("my-harness/system.md.j2").read_text()


def test_an_agent_with_tools_serves_a_simulated_user(provider, clone):
    provider.policy = stand_ins.desk
    follow_tutorial("tools.md")
    assert "Call status first" in Path("my-assistant/tools.toml").read_text()


def test_a_search_s_winner_becomes_a_trained_model(provider, clone):
    provider.policy = stand_ins.pantry
    follow_tutorial("train.md")
    assert Path("traces/grpo/model/model.safetensors").is_file()


def test_a_page_may_differ_from_the_output_in_figures_but_not_in_words_or_order():
    printed = ["Spent: 12 calls", "noise", "Verdict: improved"]
    assert as_printed(["Spent: 1,300 calls", "...", printed[2]], printed)[0] == printed[0]
    for shown in ["Verdict: worse"], printed[::-1]:
        with pytest.raises(AssertionError, match="Not printed"):
            as_printed(shown, printed)
