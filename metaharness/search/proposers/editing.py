"""The tools with which the built-in proposer changes, tries and submits a candidate."""

from typing import Annotated

from msgspec import Meta

from metaharness.errors import InputError, nearest
from metaharness.evaluation.learning import Learner, labelled
from metaharness.harness.sources import Harness
from metaharness.harness.trees import read_folder, write_folder
from metaharness.search.proposers.files import (
    editable,
    existing,
    text_of,
)
from metaharness.search.proposers.reading import ReadTrace, Use, side_by_side
from metaharness.search.validation import accept, checked_harness, require_sandbox
from metaharness.search.workspace import HYPOTHESIS, Workspace, train_traces
from metaharness.storage import digest
from metaharness.traces.events import Noted

ACCEPTED = "Accepted."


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
        tasks = population.trace_names
        for name in set(self.files) - tasks.keys():
            raise InputError(f"No train task has the file {name!r}. {nearest(name, tasks)}")
        chosen = [task for name, task in tasks.items() if name in self.files]
        folder = workspace.records / "smoke" / digest(harness.hash, sorted(self.files))[:12]
        learner = Learner(population.run, harness, population.first_memory, folder)
        await learner.withhold(chosen)
        await learner.store_examples([t for t in population.splits.train if t not in chosen])
        await learner.play(chosen, "smoke test", paid=False)
        write_folder(workspace.path / "smoke", train_traces(folder, tasks))
        table = side_by_side(workspace, f"history/{workspace.parent}/train", "smoke")
        return f"The candidate is valid.\n{table}\n\n{await ReadTrace('smoke').run(workspace)}"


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
