"""The built-in proposer's tools. Each struct is a schema, and its docstring the description."""

import csv
import errno
import inspect
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import regex
from msgspec import Meta

from metaharness.errors import InputError, nearest
from metaharness.evaluation.learning import Learner, labelled
from metaharness.harness.sources import Harness
from metaharness.harness.trees import read_folder, write_folder
from metaharness.search.proposers.files import (
    editable,
    existing,
    files_under,
    inside,
    page,
    text_of,
)
from metaharness.search.validation import accept, checked_harness, require_sandbox
from metaharness.search.workspace import HYPOTHESIS, Workspace, train_traces
from metaharness.storage import digest
from metaharness.traces.events import Noted
from metaharness.traces.reader import read_trace
from metaharness.traces.transcript import parting, transcript
from metaharness.types import Tool, ToolCall

MATCHES = 60
ACCEPTED = "Accepted."
Offset = Annotated[int, Meta(ge=0, description="Where to go on from, as a cut result says.")]


class Use(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    async def run(self, workspace: Workspace) -> str:
        raise NotImplementedError


class List(Use, frozen=True):
    """List the files under a folder, at any depth, with their sizes in bytes."""

    path: str = "."
    offset: Offset = 0

    async def run(self, workspace: Workspace) -> str:
        lines = [
            f"{name}  {path.stat().st_size}" for name, path in files_under(workspace, self.path)
        ]
        return page("\n".join(lines), self.offset)


class Read(Use, frozen=True):
    """Read a file as it is. Given a folder, read every file in it."""

    path: str
    offset: Offset = 0

    async def run(self, workspace: Workspace) -> str:
        files = files_under(workspace, self.path)
        if inside(workspace, self.path).is_file():
            return page(text_of(files[0][1]), self.offset)
        return page("\n".join(f"==> {name}\n{text_of(path)}" for name, path in files), self.offset)


class Trace(Use, frozen=True):
    """Read a trace, or every trace in a folder, as a transcript: replies, actions, results and the
    ending. `prompts` lists the model calls, counted from 1, whose exact messages to add. `failed`
    keeps only the traces that scored under 1."""

    path: str
    prompts: tuple[int, ...] = ()
    failed: bool = False
    offset: Offset = 0

    async def run(self, workspace: Workspace) -> str:
        parts = []
        for name, path in files_under(workspace, self.path):
            if path.suffix == ".jsonl" and "memory" not in Path(name).parts:
                trace = read_trace(path)
                if not (self.failed and trace.outcome and trace.outcome.score == 1):
                    parts.append(f"==> {name}\n{transcript(trace, self.prompts)}")
        return page("\n\n".join(parts) or "No such trace.", self.offset)


class Grep(Use, frozen=True):
    """Search the files under a path for a regular expression. Shows the text around each match."""

    pattern: str
    path: str = "."

    async def run(self, workspace: Workspace) -> str:
        found = []
        for name, path in files_under(workspace, self.path):
            for number, line in enumerate(text_of(path).split("\n"), 1):
                if match := regex.search(self.pattern, line, timeout=5):
                    start, end = (
                        max(match.start() - 80, 0),
                        min(match.end(), match.start() + 200) + 120,
                    )
                    shown = "..." * (start > 0) + line[start:end] + "..." * (end < len(line))
                    found.append(f"{name}:{number}: {shown}")
        more = [f"[{len(found) - MATCHES} more lines match.]"] if len(found) > MATCHES else []
        return "\n".join(found[:MATCHES] + more) or "No match."


class Compare(Use, frozen=True):
    """Compare two candidates' train traces: each task's score, turns and tokens. With `file`, such as
    003.jsonl, show where that task's two episodes part."""

    first: int
    second: int
    file: str = ""
    offset: Offset = 0

    async def run(self, workspace: Workspace) -> str:
        folders = [f"history/{number}/train" for number in (self.first, self.second)]
        if self.file:
            a, b = (read_trace(existing(workspace, f"{f}/{self.file}")) for f in folders)
            return page(parting(a, b, (folders[0], folders[1])), self.offset)
        return page(_side_by_side(workspace, *folders), self.offset)


class StartFrom(Use, frozen=True):
    """Replace candidate/ with an earlier candidate's harness, which becomes the parent."""

    candidate: int

    async def run(self, workspace: Workspace) -> str:
        existing(workspace, f"history/{self.candidate}/harness")
        workspace.start_from(self.candidate)
        return f"candidate/ is now a copy of candidate {self.candidate}."


class Write(Use, frozen=True):
    """Create or replace a file under candidate/."""

    path: str
    content: str

    async def run(self, workspace: Workspace) -> str:
        path = editable(workspace, self.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.content.encode())
        return f"Wrote {self.path}."


class Edit(Use, frozen=True):
    """In a file under candidate/, replace `old`, which must occur exactly once, with `new`."""

    path: str
    old: str
    new: str

    async def run(self, workspace: Workspace) -> str:
        editable(workspace, self.path)
        text = text_of(existing(workspace, self.path))
        if (count := text.count(self.old)) != 1:
            raise InputError(f"`old` occurs {count} times in {self.path}, and must occur once.")
        return await Write(self.path, text.replace(self.old, self.new)).run(workspace)


class Delete(Use, frozen=True):
    """Delete a file under candidate/."""

    path: str

    async def run(self, workspace: Workspace) -> str:
        editable(workspace, self.path).unlink()
        return f"Deleted {self.path}."


class SmokeTest(Use, frozen=True):
    """Check that candidate/ is valid, which is free. With `files`, names from a train index such as
    003.jsonl, also play those tasks with the real model, which is paid for: you get their results
    beside the parent's, and their transcripts. The raw traces go to smoke/. Any stored examples are
    all those of train but these tasks."""

    files: Annotated[tuple[str, ...], Meta(max_length=5)] = ()

    async def run(self, workspace: Workspace) -> str:
        population, harness = workspace.population, await checked_harness(workspace)
        if not self.files:
            return "The candidate is valid."
        played = population.splits.train[: population.splits.played]
        tasks = {f"{position:03}.jsonl": task for position, task in enumerate(played, 1)}
        for name in set(self.files) - tasks.keys():
            raise InputError(f"No train task has the file {name!r}. {nearest(name, tasks)}")
        chosen = [task for name, task in tasks.items() if name in self.files]
        folder = workspace.records / "smoke" / digest(harness.hash, sorted(self.files))[:12]
        learner = Learner(population.run, harness, population.first_memory, folder)
        await learner.store_examples([t for t in population.splits.train if t not in chosen])
        await learner.play(chosen, "smoke test", paid=False)
        write_folder(workspace.path / "smoke", train_traces(folder, played))
        table = _side_by_side(workspace, f"history/{workspace.parent}/train", "smoke")
        return f"The candidate is valid.\n{table}\n\n{await Trace('smoke').run(workspace)}"


class RunPython(Use, frozen=True):
    """Run Python in the sandbox, free of charge, and get the end of what it prints. It sees the
    names of candidate/hooks.py, and the `state` that `learn` gets, with the parent's memory and all
    labelled train examples. It cannot call a model. Use it to try an idea over all of them."""

    code: str

    async def run(self, workspace: Workspace) -> str:
        population, files = workspace.population, read_folder(workspace.candidate)
        call = f"\ndef learn(state, *_):\n    exec({self.code!r}, globals() | {{'state': state}})\n"
        harness = Harness(files | {"hooks.py": files.get("hooks.py", b"") + call.encode()})
        await require_sandbox(population.run.bench, harness)
        folder = workspace.records / "python" / digest(harness.hash, workspace.parent)[:12]
        learner = Learner(population.run, harness, population.memory(workspace.parent), folder)
        examples = await labelled(population.run.bench.task_set, population.splits.train)
        trace = await learner.learn(examples, may_call=False)
        printed = [event.text for event in trace.events if isinstance(event, Noted)]
        return "\n".join([*printed, *(each.detail for each in learner.problems)]) or "No output."


class Submit(Use, frozen=True):
    """Write HYPOTHESIS.md and hand in candidate/. If it is turned down, you get the error. If it is
    accepted, this conversation ends."""

    hypothesis: Annotated[str, Meta(description="The text of HYPOTHESIS.md, as TASK.md describes.")]

    async def run(self, workspace: Workspace) -> str:
        workspace.write(HYPOTHESIS, self.hypothesis)
        await accept(workspace, "")
        return ACCEPTED


def _side_by_side(workspace: Workspace, *folders: str) -> str:
    def rows(folder: str) -> dict[str, dict[str, str]]:
        lines = text_of(existing(workspace, f"{folder}/index.tsv")).splitlines()
        return {row["file"]: row for row in csv.DictReader(lines, delimiter="\t")}

    before, after = map(rows, folders)
    lines = [" -> ".join(folders)]
    for name in sorted(before.keys() & after.keys()):
        changes = (
            f"{k} {before[name][k]} -> {after[name][k]}" for k in ("score", "turns", "tokens")
        )
        lines.append(f"{name}: {', '.join(changes)}")
    return "\n".join(lines)


_USES = {re.sub(r"\B([A-Z])", r"_\1", use.__name__).lower(): use for use in Use.__subclasses__()}


def _schema(name: str, use: type[Use]) -> Tool:
    body: dict[str, Any] = msgspec.json.schema(use)["$defs"][use.__name__]
    parameters = {key: body[key] for key in ("type", "properties", "required")}
    return Tool(name, " ".join(inspect.cleandoc(use.__doc__ or "").split()), parameters)


SCHEMAS = tuple(_schema(name, use) for name, use in _USES.items())


async def use(call: ToolCall, workspace: Workspace) -> str:
    """A tool's result. The proposer's own mistakes come back as text."""
    try:
        if call.name not in _USES:
            raise InputError(f"There is no tool {call.name!r}. {nearest(call.name, _USES)}")
        arguments = msgspec.json.decode(call.arguments or "{}", type=_USES[call.name], strict=False)
        return await arguments.run(workspace)
    except (InputError, ValueError, regex.error, TimeoutError) as error:
        return f"Error: {error}"
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        return f"Error: {error.strerror}."
