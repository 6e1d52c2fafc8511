"""Follows a tutorial as a reader would: it saves the files, and runs the commands in a shell.

A `text` block holds lines that the `sh` block before it prints, in their order. Figures and hashes
may differ, since prices and machines do. With UPDATE_TUTORIALS=1, the page is given the new ones.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.conftest import ROOT
from tests.promises.documented import parsed

BLOCK = re.compile(r"(?s)(?:as\s`(?P<file>[^`]+)`:\n\n)?```(?P<kind>\w+)\n(?P<text>.*?)```")
# These install, serve until stopped, or need GitHub, a GPU or a benchmark's data.
NOT_RUN = re.compile(r"^(pip|export|gh) |^metaharness view|qwen3|tau2:")


def shape(line):
    """A line without its figures, but for a step's number at its start."""
    step, rest = re.fullmatch(r"(\d+/\d+|)(.*)", line).groups()
    return step, re.sub(r"\b[0-9a-f]{7,}\b|[-+]?\d[\d,.]*( (s|min)\b)?|─+", "#", rest).split()


def run_block(text, programs):
    lines = text.replace("\\\n", "").splitlines()
    for line in filter(NOT_RUN.search, lines):
        if line.startswith("metaharness"):
            parsed(line.partition(" #")[0].removeprefix("metaharness "))
    script = "\n".join([*(line for line in lines if not NOT_RUN.search(line)), "echo; pwd"])
    variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["bash", "-ec", script], env=variables, **merged)
    assert done.returncode == 0, f"{text}\n{done.stdout}"
    *printed, folder = done.stdout.splitlines()
    os.chdir(folder)
    return [line.rstrip() for line in printed]


def as_printed(shown, printed):
    rest, found = iter(printed), []
    for line in shown:
        if line not in ("", "..."):
            own = next((each for each in rest if shape(each) == shape(line)), None)
            assert own is not None, "\n".join([f"Not printed: {line}", "", *printed])
            line = own
        found.append(line)
    return found


def follow_tutorial(name, programs=Path(sys.executable).parent):
    page, printed = ROOT / "docs/tutorials" / name, []

    def step(block):
        nonlocal printed
        if block["file"]:
            # The mock is not at OpenAI's address, so it would be taken for a Chat server.
            text = re.sub(r'(?m)^model = "openai/.*', r'\g<0>\napi = "responses"', block["text"])
            Path(block["file"]).write_text(text)
        elif block["kind"] == "sh":
            printed = run_block(block["text"], programs)
        elif block["kind"] == "text":
            lines = as_printed(block["text"].splitlines(), printed) or printed
            return "```text\n" + "\n".join(lines).strip("\n") + "\n```"
        return block[0]

    updated = BLOCK.sub(step, page.read_text())
    if os.environ.get("UPDATE_TUTORIALS"):
        page.write_text(updated)
