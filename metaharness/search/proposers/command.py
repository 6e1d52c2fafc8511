"""A shell line as the proposer, such as a coding agent."""

import asyncio
import os
from pathlib import Path

from metaharness.errors import InputError, MachineError
from metaharness.keys import held_in, masked
from metaharness.search.prompting import PROMPTS
from metaharness.search.workspace import Workspace

TIME_LIMIT = 2 * 3600


class Command:
    name = "command"
    attempts: float = 3
    reads_traces = True
    caveat = (
        "What the proposer's command spends is outside the budget and the totals. It runs with "
        "your rights, and not in the sandbox."
    )

    def __init__(self, line: str) -> None:
        if not line.strip():
            raise InputError('Give the proposer a shell line, as in "command:claude -p".')
        self._line = line

    async def write(self, workspace: Workspace, problem: str | None) -> None:
        task = (workspace.path / "TASK.md").read_text(encoding="utf-8")
        prompt = PROMPTS.get_template("command.md.j2").render(task=task, problem=problem)
        log, bench = workspace.records / "proposer.log", workspace.population.run.bench
        lent = workspace.population.strategy.proposer_key
        withheld = {n for n, value in os.environ.items() if held_in(os.fsencode(value))} - {*lent}
        environment = {n: value for n, value in os.environ.items() if n not in withheld} | {
            "METAHARNESS_PROJECT": str(Path.cwd()),
            "METAHARNESS_CANDIDATE": str(workspace.number),
            "GIT_CEILING_DIRECTORIES": str(workspace.path.resolve().parent),
        }
        with log.open("ab") as output:
            process = await asyncio.create_subprocess_shell(
                self._line,
                cwd=workspace.path,
                env=environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            # Ends all that the command started once its input closes, even if we are killed.
            undertaker = await asyncio.create_subprocess_shell(
                f"read _; kill -9 -{process.pid}",
                stdin=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
            try:
                await asyncio.wait_for(process.communicate(prompt.encode()), TIME_LIMIT)
            except TimeoutError:
                raise MachineError(
                    f"The proposer ran for {TIME_LIMIT} seconds. See {log}."
                ) from None
            finally:
                await undertaker.communicate(b"\n")
                await process.wait()
                log.write_bytes(masked(log.read_bytes()))
        if process.returncode:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
            raise MachineError(
                f"The proposer's command, run in {workspace.path}, exited with status "
                f"{process.returncode}: {last} (see {log})"
                + ". It is given no key, unless --proposer-key names its variable."
                * bool(withheld)
            )
        if bench.reload_tasks().fingerprint != bench.task_set.fingerprint:
            raise InputError(
                "The tasks or their grader changed while the proposer ran. Restore them."
            )
