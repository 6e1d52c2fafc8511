"""The tools with which the built-in proposer reads the workspace."""

import csv
from pathlib import Path
from typing import Annotated

import msgspec
import regex
from msgspec import Meta

from metaharness.search.proposers.files import (
    existing,
    files_under,
    inside,
    page,
    text_of,
)
from metaharness.search.workspace import Workspace
from metaharness.traces.reader import read_trace
from metaharness.traces.transcript import parting, transcript

MATCHES = 60
Offset = Annotated[int, Meta(ge=0, description="Where to go on from, as a cut result says.")]


class Use(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A call to a tool. The fields are its schema, and the docstring its description."""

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


class ReadTrace(Use, frozen=True):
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
    """Compare two candidates' train traces: each task's score, turns and tokens. With `file`,
    such as 003.jsonl, show where that task's two episodes part."""

    first: int
    second: int
    file: str = ""
    offset: Offset = 0

    async def run(self, workspace: Workspace) -> str:
        folders = [f"history/{number}/train" for number in (self.first, self.second)]
        if self.file:
            a, b = (read_trace(existing(workspace, f"{f}/{self.file}")) for f in folders)
            return page(parting(a, b, (folders[0], folders[1])), self.offset)
        return page(side_by_side(workspace, *folders), self.offset)


def side_by_side(workspace: Workspace, *folders: str) -> str:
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
