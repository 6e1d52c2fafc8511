"""A scripted policy obeys the word OBEY in its prompt, so that tests can make a candidate win."""

import shlex
import sys
import textwrap
from pathlib import Path

import pytest

from metaharness import api
from metaharness.sandbox.view import why_unavailable
from tests.scenes import MODEL, colour_of, colours

PRELUDE = """
import os, shutil, sys
from pathlib import Path
n = int(os.environ["METAHARNESS_CANDIDATE"])
project = Path(os.environ["METAHARNESS_PROJECT"])
notes = project / "notes"
with (notes / "proposals.log").open("a") as log: print(n, file=log)
def say(text):
    with open("candidate/system.md.j2", "a") as file: print(text, file=file)
Path("HYPOTHESIS.md").write_text(f"Idea {n}\\n\\nDiagnosis: none.")
"""


@pytest.fixture
def search(provider):
    """`search(code)` runs a search whose proposer is that Python, unless another is named."""
    provider.policy = lambda request: colour_of(request) if "OBEY" in request.text else "pink"

    def start(code="", harness="zero-shot", tasks=None, proposer=None, iterations=1, **options):
        Path("propose.py").write_text(PRELUDE + textwrap.dedent(code))
        line = shlex.join([sys.executable, str(Path("propose.py").resolve())])
        name = options.pop("name", "s")
        Path("notes").mkdir(exist_ok=True)
        options = {"proposer_path": ["notes"], "unconfined": bool(why_unavailable())} | options
        own = options.keys() & api.Strategy.__dataclass_fields__
        strategy = api.Strategy(iterations=iterations, **{key: options.pop(key) for key in own})
        options = api.Options(**{"train_size": 3} | options)
        arguments = harness, tasks or colours(), MODEL, proposer or f"command:{line}", options
        return api.search(*arguments, strategy, name=name)

    return start
