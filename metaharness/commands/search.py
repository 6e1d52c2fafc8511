"""`search`: opens the run and its repository, and keeps the result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import git

from metaharness.core.errors import InputError, log
from metaharness.core.options import Options, Strategy
from metaharness.environments import GivenTasks
from metaharness.episode.interrupts import blocking, cancellable
from metaharness.harness.repository import find_repository
from metaharness.models.local.model import FREE
from metaharness.run.futility import Watch
from metaharness.run.results import dry_run, end_if_dry
from metaharness.run.resuming import edition_in
from metaharness.run.run import Run
from metaharness.run.setup import PROPOSER, Players
from metaharness.run.snapshots import keep_snapshot
from metaharness.search.lineage import Lineage, check_name, name_of
from metaharness.search.loop import run_search
from metaharness.search.planning import SearchPlan, plan_search
from metaharness.search.proposers import GivenProposer, model_for
from metaharness.search.records import SearchResult


@cancellable
async def asearch(
    harness: str,
    tasks: GivenTasks,
    model: Players,
    proposer: GivenProposer,
    options: Options = Options(),
    strategy: Strategy = Strategy(),
    *,
    name: str | None = None,
    repository: Path | None = None,
) -> SearchResult:
    """Search for a better harness. Calling it again with the same arguments resumes the search.

    Commits go to `repository`, else to the working folder's, else to one in the run's folder.
    """
    if name is not None:
        check_name(name)
    if repository and not find_repository(repository):
        raise InputError(
            f"--repository {repository} is not a git repository. Run `git init` there."
        )
    if (own := model_for(proposer, strategy)) is not None:
        model = {**(model if isinstance(model, Mapping) else {"policy": model}), PROPOSER: own}
    also = strategy.also_model
    async with Run(tasks=tasks, model=model, options=options, also=also, sealing=True) as run:
        plan = await plan_search(run, harness, proposer, strategy)
        end_if_dry(plan.estimate())
        _claim(run, harness, plan, name)
        repo = _repository(repository, run.folder)
        private = run.setup.is_private(repo, plan.memory.files)
        name = name_of(name, run.id)
        writer = (
            run.setup.models[PROPOSER].identity["model"] if PROPOSER in run.setup.models else ""
        )
        lineage = Lineage(repo, name, run.folder, plan.memory.hash, private, writer)
        log.info(f"Search {lineage.name}, in {run.folder}.")
        keep_snapshot(run.folder, plan.memory)  # `ablate` starts from it too
        return await run_search(run, plan, lineage)


search = blocking(asearch)
estimate_search = dry_run(asearch)


def _claim(run: Run, harness: str, plan: SearchPlan, name: str | None) -> None:
    setup = run.setup
    settings = setup.settings(plan.baseline.hash, plan.memory.hash, name=name)
    settings |= plan.strategy.fixed() | {"also_model": [dict(m.identity) for m in setup.others]}
    # A search can change proposers, but not to or from `knobs`, which plays no train task.
    settings["proposer"] = "a model, a command or manual" if plan.proposer.reads_traces else "knobs"
    settings |= plan.bounds.settings()
    # A search is there to mend a baseline's form, so only a costly one is stopped for that.
    free = setup.models["policy"].price == FREE
    watch = Watch({"refused", "rejected", *(() if free else ["no action"])})
    about: dict[str, Any] = {"memory": plan.memory, "apart": plan.proposer.name}
    run.claim("search", settings, watch, harness=harness, harnesses=[plan.baseline], **about)
    edition_in(run.folder, plan.baseline)  # it says so if the stored baseline is a former one


def _repository(chosen: Path | None, run_folder: Path) -> git.Repo:
    own = run_folder if (run_folder / ".git").exists() else None
    return find_repository(chosen or own or Path.cwd()) or git.Repo.init(run_folder)
