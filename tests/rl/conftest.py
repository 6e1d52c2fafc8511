import os
from pathlib import Path

import pytest

from metaharness.api import Options
from metaharness_rl import api

TOY = str(Path(__file__).with_name("toy.toml"))
TEACHER = "python/metaharness_rl.teacher:reply"


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with a teacher's `data`, and the tiny model that `sft` made of it."""
    folder, before = tmp_path_factory.mktemp("toy"), Path.cwd()
    os.chdir(folder)
    try:
        options = Options(limit=24, max_turns=70, out=folder / "data")
        api.collect("compact-bpe", "household", TEACHER, options, online=True, validation=0.2)
        assert api.sft(folder / "data", TOY, out=folder / "sft").stop_reason == "complete"
    finally:
        os.chdir(before)
    return folder
