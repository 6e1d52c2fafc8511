"""The programs of the manual's pages on the Python API, as they stand there."""

import ast
import re
import runpy
import textwrap
from inspect import CO_COROUTINE
from pathlib import Path

import pytest

from metaharness.api import Options
from tests.conftest import ROOT
from tests.mocks import Call
from tests.scenes import MODEL, run


def program(page, heading):
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"(?s)```python\n(.*?)```", section)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "printed"),
    [
        ("Your own model", "1.0 0.00126"),
        ("Your own grader", "1.0"),
        ("Your own tasks", "'cave': 1.0"),
        ("Your own proposer", "improved"),
    ],
)
def test_each_object_s_program_runs_offline(project, capsys, heading, printed):
    Path("mine.py").write_text(program("extending.md", heading))
    runpy.run_path("mine.py", run_name="__main__")
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("heading", "name", "episodes"),
    [("Notebooks and async code", "result", 2), ("Run", "traces", 4)],
)
async def test_each_notebook_cell_can_be_awaited(provider, heading, name, episodes):
    provider.policy = lambda request: "<action>finish</action>"
    cell, names = re.sub(r"limit=\d+", "limit=2", program("python.md", heading)), {}
    code = compile(cell, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    assert code.co_flags & CO_COROUTINE
    await eval(code, names)
    found = names[name].measure() if name == "traces" else names[name].measurement
    assert found.scored == episodes


def test_the_command_of_the_guide_for_contributors_says_what_stopped_it(project):
    names = {}
    exec(textwrap.dedent("   " + program("contributing.md", "Add a command").lstrip()), names)
    rows = [{"text": f"Case {n}", "label": "ab"[n % 2], "split": "train"} for n in range(4)]
    assert len(names["hardest"]("zero-shot", rows, lambda request, seed: "a").tasks) == 2
    broken = names["hardest"]("zero-shot", rows, lambda request, seed: 1 / 0, Options(retries=0))
    assert (broken.stop_reason, broken.tasks) == ("errored", [])


def test_the_desk_of_the_docs_is_played_alone_and_with_a_customer(provider):
    parts = (program("environments.md", part) for part in ("Tools", "A simulated user"))
    Path("desk.py").write_text("\n".join(parts))

    def policy(request):
        order = re.search(r"order (\d+)", request.text)[1]
        if not request.tools:
            return "STOP" if "Done." in request.text else f"Cancel order {order}."
        return "Done." if "status" in request.text else Call("cancel", {"id": int(order)})

    provider.policy = policy
    assert run("assistant", "python:desk.py:tasks", limit=2).score == 1
    talk = run("assistant", "python:desk.py:conversations", limit=2, role=[f"user={MODEL}"])
    assert (talk.score, talk.measurement.roles["user"].calls) == (1, 2)
