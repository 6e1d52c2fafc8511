import json
from pathlib import Path

import pytest

from metaharness import api
from metaharness.api import InputError
from tests.scenes import cli, colour_of, colours, run
from tests.search.conftest import search  # noqa: F401


def test_a_summary_gives_the_verdict_the_candidates_and_the_change(search):  # noqa: F811
    search("say('OBEY ```'); Path('HYPOTHESIS.md').write_text('a | @b `c` <img>')")
    api.report("s", "summary.md")
    text = Path("summary.md").read_text()
    assert "**Candidate 1 is better than the baseline.** On test it scores 100.0%" in text
    assert "| 1 | 0 | `` a \\| @b `c` <img> `` | 100.0%" in text
    assert "````diff\n" in text and "+OBEY ```\n" in text


def test_a_report_holds_traces_of_test_only_on_request_which_is_a_look(provider, project):
    provider.policy = colour_of

    def looks():
        return run("zero-shot", colours(), split="test", out="traces/e").test_looks

    assert looks() == 1
    done = json.loads(cli("report", "traces/e", "--out", "r.html", "--json").stdout)
    assert (done["traces"], done["traces_left_out"], looks()) == (0, 12, 1)
    done = api.report("traces/e", "r.html", traces=5, test_traces=True)
    assert (done.traces, done.traces_left_out, looks()) == (5, 7, 2)


def test_a_folder_with_no_run_is_refused(project):
    with pytest.raises(InputError, match="holds no run"):
        api.report(".", "r.html")
