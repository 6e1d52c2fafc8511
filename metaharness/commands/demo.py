"""`demo`: a real search with a small local model, on generated requests."""

import random
from pathlib import Path

import git
import msgspec

from metaharness.commands.search import search
from metaharness.core.errors import InputError
from metaharness.core.options import Options, Strategy
from metaharness.core.storage import file_name, ignored_folder
from metaharness.run.layout import DEMO_RUN, RUNS
from metaharness.search.records import SearchResult

MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
MARK = ".demo"
SIZES = {"train": 160, "dev": 40, "test": 80}

THINGS = """apple basket blanket bottle bowl box brush bucket cloth cup dish flask fork glass helmet
jar jug kettle knife ladle lemon lid melon mug onion pan peach pear pepper pitcher plate platter pot
potato pumpkin saucer scarf shirt skillet sock spatula sponge spoon teapot tin tomato towel tray
tumbler vase whisk wok carrot cabbage mango napkin"""

COMMANDS = {
    "clean {} with sink": ("The {} is dirty", "There is mud on the {}", "Please wash the {}"),
    "heat {} with microwave": ("The {} is too cold", "Warm up the {}", "I want the {} hot"),
    "cool {} with fridge": ("The {} is too warm", "Chill the {} for me", "I need the {} icy"),
    "move {} to shelf": ("The {} is in the way", "Tidy the {} away", "We are done with the {}"),
    "examine {} with lamp": ("I cannot see the {}", "Is the {} cracked?", "Check the {} closely"),
}


def demo(
    proposer: str = "knobs", *, budget_usd: float | None = None, out: Path | None = None
) -> SearchResult:
    """The folder gets the tasks, the run, and a git repository of its own."""
    folder = out or RUNS / f"demo-{file_name(proposer)}".removesuffix("-knobs")
    if folder.is_file() or (any(folder.glob("*")) and not (folder / MARK).exists()):
        raise InputError(f"{folder} holds something that is not a demo. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()
    ignored_folder(folder)
    git.Repo.init(folder)
    write_requests(folder / "tasks")
    options = Options(out=folder / DEMO_RUN, max_reply_tokens=12, budget_usd=budget_usd)
    tasks = f"classify:{folder / 'tasks'}"
    strategy = Strategy(iterations=5)
    return search(
        "zero-shot", tasks, MODEL, proposer, options, strategy, name="demo", repository=folder
    )


def write_requests(folder: Path) -> None:
    """Each answer occurs once, so copying a stored example's answer is never right."""
    chance = random.Random(0)
    rows = [
        {"text": chance.choice(requests).format(thing), "label": command.format(thing)}
        for command, requests in COMMANDS.items()
        for thing in THINGS.split()
    ]
    chance.shuffle(rows)
    folder.mkdir(exist_ok=True)
    for split, size in SIZES.items():
        (folder / f"{split}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows[:size]))
        del rows[:size]
