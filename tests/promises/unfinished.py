"""Makes a repository whose searches the first release left unfinished. The tasks are made up.

Run it from a checkout of that release: python -m tests.promises.unfinished
"""

import hashlib
import json
import os
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.mocks import Call, Failure, MockServer
from tests.promises.stored import anonymous
from tests.scenes import COLOURS, MODEL, cli, colour_of, git, harness, write_rows

ARCHIVE = Path(__file__).resolve().with_name("unfinished-1.tar.xz")
OBEY = "command:echo OBEY >> candidate/system.md.j2; echo Obey > HYPOTHESIS.md"
SEARCH = "search", "--tasks", "classify:rows.jsonl", "--model", MODEL, "--iterations", 1, "--json"
SEARCHES = {
    "in a proposal": [*SEARCH, "few-shot", "--proposer", MODEL],
    "in the verdict": [*SEARCH, "agent", "--proposer", OBEY, "--name", "named"],
}


def rows(instruction):
    return [
        {
            "instruction": instruction,
            "text": f"item {n} is {COLOURS[n % 3]}",
            "label": COLOURS[n % 3],
        }
        for n in range(60)
    ]


def policy(request):
    if not request.tools:
        return colour_of(request) if "OBEY" in request.text else "pink"
    steps = [
        Call("read", {"path": "REFERENCE.md"}),
        Call("read", {"path": "history/0/result.json"}),
        Call("write", {"path": "candidate/system.md.j2", "content": "OBEY"}),
        Call("submit", {"hypothesis": "Obey"}),
    ]
    return steps[sum(role == "assistant" for role, _ in request.messages)]


def name_of(request):
    return hashlib.sha256(json.dumps(request.body, sort_keys=True).encode()).hexdigest()[:12]


def build(server):
    git("init", "--template=")
    write_rows("rows.jsonl", rows("Name the colour."))
    Path(harness("few-shot", "agent"), "notes.log").write_text("Git ignores this.")
    Path(".gitignore").write_text("*.log\n")
    paid = {}
    for name, arguments in SEARCHES.items():
        answered = paid[name] = []

        def until_the_credit_ends(request, name=name, answered=answered):
            looks = Path(".metaharness/looks.jsonl").exists()
            if name == "in a proposal" and request.tools and len(request.messages) > 6:
                return Failure(402)
            if looks and "OBEY" in request.text and len(answered) % 4 == 0:
                return Failure(402)
            answered.append(name_of(request))
            return policy(request)

        server.policy = until_the_credit_ends
        done = cli(*arguments, "--concurrency", 1)
        assert json.loads(done.stdout)["stop_reason"] == "refused", done.stderr
    Path("paid.json").write_text(json.dumps(paid))


if __name__ == "__main__":
    with MockServer() as server, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= server.env
        build(server)
        with tarfile.open(ARCHIVE, "x:xz") as file:
            file.add(".", filter=anonymous)
