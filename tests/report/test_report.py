import base64
import gzip
import json
import re
from pathlib import Path

import pytest

from metaharness import api
from metaharness.api import InputError
from metaharness.report.viewer.pages import page
from metaharness.report.viewer.site import Site
from tests.scenes import MODEL, cli, colour_of, colours, edit, run, write_rows
from tests.search.conftest import search  # noqa: F401


def pages_in(report):
    packs = json.loads(re.search('"packed".*?>(.*?)</script>', Path(report).read_text())[1])
    return b"".join(gzip.decompress(base64.b64decode(each)) for each in packs["packs"]).decode()


@pytest.mark.slow
def test_a_summary_gives_the_verdict_the_candidates_and_the_change(search):  # noqa: F811
    search("say('OBEY ```'); Path('HYPOTHESIS.md').write_text('a | @b `c` <img>')")
    api.report("s", "summary.md")
    text = Path("summary.md").read_text()
    assert "**Candidate 1 is better than the baseline.** On 12 test tasks it scores 100.0%" in text
    assert "| 1 | 0 | `` a \\| @b `c` <img> `` | 100.0%" in text
    assert "was proposed:\n\n```\na | @b `c` <img>\n```" in text
    assert "````diff\n" in text and "+OBEY ```\n" in text


@pytest.mark.slow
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


def test_a_report_keeps_the_paths_in_a_task_and_cuts_those_in_a_message(provider, project):
    provider.policy = lambda request: "red"
    write_rows("tasks.jsonl", [{"text": f"cat {project}/a", "label": "red"}])
    Path("grader.py").write_text(f"def grade(a, *_): return a != 'red' or open('{project}/b')")
    run("zero-shot", "classify:tasks.jsonl", out="traces/e", grader="python:grader.py:grade")
    api.report("traces", "r.html")
    text = pages_in("r.html")
    assert f"cat {project}/a" in text and "…/b" in text and f"{project}/b" not in text


@pytest.mark.slow
def test_each_trial_says_what_it_found(search):  # noqa: F811
    search("say('OBEY')")
    options, tasks = api.Options(), colours()
    api.gate("traces/s/candidates/1/harness", "zero-shot", tasks, MODEL, options)
    api.ablate("s", None, tasks, MODEL, options)
    api.transfer("s", None, [tasks], ["openai/gpt-4.1"], options)
    api.fork(next(Path("traces/s/candidates/0").glob("episodes/dev/*")), tasks, MODEL)
    api.report("traces", "r.md")
    findings = "The gate failed", "of that is hunk 1.", "openai/gpt-4.1", "The two never part"
    site = Site(Path("traces").resolve())
    pages = "".join(page(site, f"run?at={path.name}") for path in site.root.iterdir())
    for text in Path("r.md").read_text(), pages:
        assert [each for each in findings if each not in text] == []


@pytest.mark.slow
def test_a_report_cuts_the_path_of_the_tasks_and_outlives_damaged_runs(search, project):  # noqa: F811
    search("say('OBEY')")
    tasks = f"classify:{project}/colours"
    api.transfer("s", None, [tasks], ["openai/gpt-4.1"], api.Options(limit=2))
    gate = api.gate("zero-shot", "zero-shot", tasks, MODEL, api.Options(limit=2))
    edit(f"{gate.run_dir}/result.json", '"gain"', '"lost"')
    Path("traces/s/candidates/1/candidate.json").write_text("{")
    assert api.report("traces", "r.html").traces
    text = pages_in("r.html")
    assert "after, on classify:…/colours with" in text and str(project) not in text
    assert "Its result.json is damaged" in text and "candidate.json is damaged" in text


@pytest.mark.slow
def test_a_search_says_that_it_has_no_score_yet_or_that_it_won_on_cost(search, provider):  # noqa: F811
    search(name="poor", budget_calls=2)
    assert api.log("poor").verdict().said == ["The baseline has not finished dev."]
    provider.policy = colour_of
    search("Path('candidate/system.md.j2').write_text('Hi')")
    assert "the same as the baseline, and won on cost." in api.log("s").verdict().said[-1]
