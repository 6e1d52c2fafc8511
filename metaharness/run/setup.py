"""The tasks, models and sandbox of a command: all loaded and checked before anything is spent."""

import dataclasses
import resource
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from metaharness import agent, config
from metaharness.agent.memory import EXAMPLES
from metaharness.core import keys
from metaharness.core.errors import BrokenHarness, InputError, install, log
from metaharness.core.importing import label_of
from metaharness.core.options import Options
from metaharness.core.storage import digest
from metaharness.core.types import GRADER, Files, Limits, LoadedModel, Price, Runner, Task, TaskSet
from metaharness.environments import GivenTasks, load_tasks
from metaharness.episode import coding
from metaharness.harness.repository import are_tracked
from metaharness.harness.sources import Harness
from metaharness.models import GivenModel, ModelTable, load_model, load_object
from metaharness.models.families import OPENAI
from metaharness.models.hosted.model import HostedModel
from metaharness.run.answer_files import with_answer_files
from metaharness.run.batchable import require_batchable
from metaharness.run.division import with_division
from metaharness.run.programs import Programs
from metaharness.sandbox import Sandbox

if TYPE_CHECKING:
    import git

    from metaharness.run.cluster.driver import Cluster


PROPOSER = "proposer"
OWN_OPTIONS = "policy", PROPOSER  # the roles that --role cannot bind
FILES_AN_EPISODE = 8  # connections, and the pipes of a sandbox or a container

Players = GivenModel | Mapping[str, GivenModel]  # the policy, or models by role


@dataclass(frozen=True)
class Setup:
    tasks_name: str
    task_set: TaskSet
    models: Mapping[str, LoadedModel]  # by role
    options: Options
    sandbox: Sandbox
    programs: Programs
    trusted: bool = False
    model_names: Sequence[str] = ()  # of the policy and the others, as the user gave them
    others: Sequence[LoadedModel] = ()  # further policies, which take turns with it
    cluster: "Cluster | None" = None
    always_asks_for_thought: bool = False  # as a run that the first release began
    rehearsal: bool = False  # a preflight, which keeps a program from its services
    agents: dict[str, str] = field(default_factory=dict)  # the coding agents' versions, by name

    @property
    def reasons(self) -> bool:
        return self.models["policy"].reasons and not self.always_asks_for_thought

    @property
    def repeats(self) -> int:
        """Episodes a task, over all policies."""
        return self.options.repeats * (1 + len(self.others))

    def policy_of(self, task: Task, repeat: int) -> int:
        """Which policy plays an episode. Even the first repeats are spread over them all."""
        return (int(digest(task.id), 16) + repeat) % (1 + len(self.others)) if self.others else 0

    def each_policy(self) -> list["Setup"]:
        return [
            dataclasses.replace(self, models={**self.models, "policy": policy}, others=())
            for policy in (self.models["policy"], *self.others)
        ]

    def price_of(self, role: str) -> Price | None:
        """Of its calls in an episode."""
        model = self.models[role]
        if self.options.batch and role == "policy" and isinstance(model, HostedModel):
            return model.batch_price
        return model.price

    @property
    def limits(self) -> Limits:
        options = self.options
        return Limits(
            turns=options.max_turns or self.task_set.max_turns,
            calls_per_turn=options.max_calls_per_turn,
            seconds=options.max_seconds,
            tokens=options.max_episode_tokens,
            usd=options.max_episode_usd,
            free_meta=options.free_meta,
        )

    @property
    def identities(self) -> dict[str, dict[str, Any]]:
        """The models that a harness may call."""
        others = PROPOSER, GRADER, *self.task_set.roles
        return {role: dict(m.identity) for role, m in self.models.items() if role not in others}

    @property
    def cast(self) -> dict[str, dict[str, Any]]:
        """Those of the environment and its judge."""
        return {role: dict(self.models[role].identity) for role in self.task_set.cast}

    @property
    def players(self) -> dict[str, dict[str, Any]]:
        """Those that it may call in an episode. A stronger consolidator must not play for it."""
        return {role: model for role, model in self.identities.items() if role != "consolidator"}

    def settings(self, harness: object = "", memory: object = "", **more: Any) -> dict[str, Any]:
        """Everything that can change a result, under the name of its option. Trees go as hashes."""
        roles = self.identities | self.cast
        own = {"harness": harness, "memory": memory}
        own["tasks"] = [self.task_set.name, self.task_set.fingerprint]
        if harness and self.agents:
            own["coding agent"] = " and ".join(sorted(self.agents.values()))
        return own | self.options.fixed() | {"model": roles.pop("policy"), "role": roles} | more

    def is_private(self, repo: "git.Repo | None", memory: Files) -> bool:
        """Whether a memory, or what is learned on top of it, may quote rows that `repo` lacks."""
        files = () if self.task_set.public else self.task_set.sources
        tracked = not files or (repo is not None and are_tracked(files, repo))
        return not tracked or self.task_set.in_memory or EXAMPLES in memory

    def reload_tasks(self) -> TaskSet:
        if self.task_set.in_memory:
            return self.task_set
        _settle(self.task_set)
        return load_tasks(self.tasks_name, self.options)

    def sandboxes(self, harness: Harness) -> bool:
        return harness.has_foreign_code and not self.trusted

    async def check_sandbox(self, harness: Harness) -> None:
        if harness.is_program:
            await self.programs.prepare(harness)
        elif self.sandboxes(harness):
            await self.sandbox.check()

    async def check_agent(self, harness: Harness, tasks: Sequence[Task]) -> None:
        """Learn the version of its coding agent, in the container of one of `tasks`."""
        if (client := harness.blueprint.agent) and client.name not in self.agents:
            if self.options.allow_host or self.options.pass_env:
                raise BrokenHarness(
                    f"--allow-host and --pass-env do not apply to {client.title}, which has the "
                    "network and the variables that each task's task.toml gives it."
                )
            self.agents[client.name] = await coding.version_of(client, self.task_set, tasks)

    def agent_version(self, harness: Harness) -> str:
        return self.agents.get(client.name, "") if (client := harness.blueprint.agent) else ""

    def runner(self, harness: Harness) -> Runner:
        if harness.is_program:
            return partial(self.programs.run, harness, self.rehearsal)
        return self.sandbox.run if self.sandboxes(harness) else agent.run


@asynccontextmanager
async def open_setup(
    tasks: GivenTasks,
    model: Players,
    options: Options,
    *,
    trusted: bool = False,
    also: Sequence[GivenModel] = (),
    sealing: bool = False,
    quiet: bool = False,
) -> AsyncIterator[Setup]:
    _allow_open_files(1024 + FILES_AN_EPISODE * options.concurrency)
    given = dict(model) if isinstance(model, Mapping) else {"policy": model}
    tables = config.model_tables()
    tables |= {each.model: each for each in given.values() if isinstance(each, ModelTable)}
    given = {role: m.model if isinstance(m, ModelTable) else m for role, m in given.items()}
    models = _bind_roles(given, tables, options)
    others = [load_for(each, tables, options, options.max_reply_tokens) for each in also]
    identities = [digest(dict(each.identity)) for each in (models["policy"], *others)]
    if len(set(identities)) < len(identities):
        raise InputError("--also-model names a model twice. Give each a [models] table of its own.")
    # The run records these, so a later command cannot put another model in an object's role.
    objects = (r for r, m in given.items() if not isinstance(m, str) and r not in OWN_OPTIONS)
    roles = *options.role, *(f"{role}={label_of(given[role])}" for role in objects)
    options = dataclasses.replace(options, role=roles)
    async with AsyncExitStack() as stack:
        for each in {id(each): each for each in (*models.values(), *others)}.values():
            stack.push_async_callback(each.close)
        task_set = with_division(load_tasks(tasks, options), options.out)
        stack.callback(_settle, task_set)
        task_set = await with_answer_files(task_set) if sealing else task_set
        sandbox = Sandbox(options.sandbox, task_set.sources)
        stack.push_async_callback(sandbox.close)
        programs = Programs(options, task_set, None if trusted else sandbox)
        stack.push_async_callback(programs.close)
        if options.allow_host:  # what a program does there is real, whatever its tasks are
            task_set = dataclasses.replace(task_set, real=True, replayable=False)
        if task_set.judged and GRADER not in models:
            raise InputError("--grader judge needs a model: pass --role grader=MODEL.")
        for role in task_set.roles:
            if role not in models:
                raise InputError(f"These tasks need a model as their {role}: --role {role}=MODEL.")
        if options.batch:
            await require_batchable([models["policy"], *others], task_set, options)
        for note in () if quiet else task_set.notes:
            log.info(note)
        if cluster := _cluster(options, task_set) if options.ray else None:
            stack.push_async_callback(cluster.close)
        name, *names = map(label_of, (tasks, given["policy"], *also))
        yield Setup(
            name, task_set, models, options, sandbox, programs, trusted, (*names,), others, cluster
        )


def _settle(task_set: TaskSet) -> None:
    if task_set.code:
        task_set.code.settle()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard)
            )


def _cluster(options: Options, task_set: TaskSet) -> "Cluster":
    if not find_spec("ray"):
        raise InputError(f"--ray needs Ray. {install('ray')}")
    from metaharness.run.cluster.driver import Cluster

    return Cluster(options, task_set)


def _bind_roles(
    given: dict[str, GivenModel], tables: Mapping[str, ModelTable], options: Options
) -> dict[str, LoadedModel]:
    if "policy" not in given or not all(isinstance(role, str) for role in given):
        raise InputError("Models by role are keyed by text, and one must be the 'policy'.")
    bound = dict.fromkeys(("policy", "consolidator"), given["policy"])
    for binding in options.role:
        role, _, name = (part.strip() for part in binding.partition("="))
        if not (role and name) or role in OWN_OPTIONS:
            raise InputError(
                f"--role {binding} must be NAME=MODEL, such as consolidator={OPENAI}. "
                "The policy and the proposer have options of their own."
            )
        bound[role] = name
    bound |= given
    # Roles that have one name or one object share a model.
    marks = {role: each if isinstance(each, str) else id(each) for role, each in bound.items()}
    distinct = {marks[role]: each for role, each in bound.items()}
    loaded = {mark: load_for(each, tables, options) for mark, each in distinct.items()}
    models = {role: loaded[mark] for role, mark in marks.items()}
    if options.max_reply_tokens:
        models["policy"] = load_for(given["policy"], tables, options, options.max_reply_tokens)
    return models


def load_for(
    given: GivenModel,
    tables: Mapping[str, ModelTable],
    options: Options,
    max_tokens: int | None = None,
) -> LoadedModel:
    keys.remember(*(table.key_env or "" for table in tables.values()))
    if isinstance(given, ModelTable):
        tables = {given.model: given}
        given = given.model
    if isinstance(given, str):
        named = set(tables)
        if max_tokens:
            tables = {given: replace(tables.get(given, ModelTable(given)), max_tokens=max_tokens)}
        model = load_model(given, tables)
        fix = f"In {config.FILE}, give it a [models.NAME] table, used by that NAME, with `price = "
        if given in named:
            fix = f"To [models.{given}] in {config.FILE}, add `price = "
        fix += "{ input = X, output = Y }`"
    else:
        model, fix = load_object(given, max_tokens), 'Give it `price = {"input": X, "output": Y}`'
    if model.price is None and (options.budget_usd is not None or options.max_episode_usd):
        raise InputError(
            f"No price is known for {label_of(given)}, so dollars cannot be capped. {fix} in "
            "dollars a million tokens; or cap --budget-tokens instead."
        )
    return model
