"""Runs a harness against a free stand-in for the model, to find its faults and guess its cost."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import msgspec
from msgspec.structs import replace

from metaharness.agent.offering import idle_wordings, offered
from metaharness.core.errors import (
    BrokenHarness,
    HarnessCrash,
    InputError,
    MachineError,
    log,
)
from metaharness.core.options import Options
from metaharness.core.types import (
    HELD_BACK,
    UNSENT,
    Brief,
    Record,
    Reply,
    Request,
    Task,
    TaskSet,
    Usage,
    placeholder,
)
from metaharness.episode.coding import NO_CALL
from metaharness.episode.ledger import Amount, Ledger
from metaharness.episode.worst import worst_case
from metaharness.harness.sources import Harness, Tree
from metaharness.protocols.admission import shorter
from metaharness.run.layout import SPEND, trace_path
from metaharness.run.learning import Learner
from metaharness.run.results import Estimate
from metaharness.run.run import Run
from metaharness.run.setup import Setup
from metaharness.run.spending import cap_of
from metaharness.run.stand_ins import StandIn, made_inert
from metaharness.traces.events import Noted
from metaharness.traces.reader import Trace, read_outcome, read_trace

EXAMPLES = 50
TASKS_TRIED = 3
PLACEHOLDERS = (
    " The environment's models are taken to be called half as often as the agent's. Here, a "
    "placeholder stands for each of their replies."
)
BATCHED = " The policy's calls are at batch prices."
NEEDS_REPLIES = "The environment failed its check, perhaps only for its model's placeholder reply."
REPLY_TOKENS, REASONING_TOKENS = 200, 1000
ASSUMPTIONS = (
    "A guess: it takes four bytes a token and replies of up to 200, with 1,000 more for a model "
    "that reasons; one call for an answer, and otherwise half the turn limit with prompts twice "
    "the first. It leaves out any learning and any judge."
)

Purpose = Literal["evaluation", "baseline", "proposal"]


class Preflight(Record, frozen=True):
    episode: Amount  # a guess at one's cost
    trace: Trace  # played with placeholder replies


def _may_need_replies(failure: str) -> bool:
    """The user's own code raised, and not as it does for a misspelt name."""
    return bool(re.search(r" raised (?!NameError|ImportError|ModuleNotFoundError)", failure))


async def _brief_of(task_set: TaskSet, task: Task) -> tuple[Brief, bool]:
    """With whether it is the task's own: one that asks a model may not open on a placeholder."""
    asked = list[Request]()

    async def ask(request: Request) -> Reply:
        asked.append(request)
        return await placeholder(request)

    open = task_set.open_with(ask) if task_set.open_with else task_set.open
    try:
        async with open(task) as environment:
            return environment.brief, True
    except MachineError as error:
        if not (asked and _may_need_replies(str(error))):
            raise
        log.warning(f"{NEEDS_REPLIES} {error}")
        return Brief("A placeholder."), False


async def run_preflight(
    run: Run, harness: Harness, memory: Tree, tasks: Sequence[Task], of: Purpose
) -> Preflight:
    """A malformed harness raises `BrokenHarness`.

    Only a search sends the environment a made-up command, and only in a proposal is every crash
    a fault: a user's own hook may rightly expect more of a reply than a placeholder gives.
    """
    await run.setup.check_sandbox(harness)
    await run.setup.check_agent(harness, tasks)
    for task in tasks[:TASKS_TRIED]:
        try:
            return await _preflight(run, harness, memory, task, of)
        except MachineError as error:
            fault = InputError(f"The environment fails on every task tried: {error}")
        except HarnessCrash as error:
            fault = BrokenHarness(f"It crashes on every task tried, before its first call: {error}")
    raise fault


async def _preflight(
    run: Run, harness: Harness, memory: Tree, task: Task, of: Purpose, inert: bool = False
) -> Preflight:
    setup = run.setup
    brief, opens = await _brief_of(setup.task_set, task)
    inert = inert or setup.task_set.real or not opens
    task_set = made_inert(setup.task_set, brief) if inert else setup.task_set
    stand_in = StandIn(
        harness, brief, of != "evaluation" or bool(brief.observation.admissible), setup
    )
    options = dataclasses.replace(
        setup.options,
        max_turns=len(stand_in.script) + 3,
        max_episode_tokens=None,
        max_episode_usd=None,
        batch=False,
    )
    free = {"models": dict.fromkeys(setup.models, stand_in), "others": (), "cluster": None}
    train = [t for t in setup.task_set.tasks if t.split == "train" and t.id != task.id]
    with TemporaryDirectory() as name:
        folder = Path(name)
        own = run.branch(
            folder,
            Ledger(folder / SPEND),
            task_set=task_set,
            options=options,
            rehearsal=True,
            **free,
        )
        learner = Learner(own, harness, memory, folder)
        await learner.store_examples(train[:EXAMPLES])
        try:
            await learner.practise([task], "", paid=setup.options.learn > 0)
        except MachineError:  # learning from an errored episode, which is dealt with below
            if not ((end := read_outcome(trace_path(folder, task, 0))) and end.owner == "machine"):
                raise
        trace = read_trace(trace_path(folder, task, 0))
    assert trace.outcome
    was_asked = trace.outcome.roles.keys() & set(task_set.roles)
    if trace.outcome.owner == "machine" and was_asked and _may_need_replies(trace.outcome.detail):
        log.warning(f"{NEEDS_REPLIES} {trace.outcome.detail}")
        return await _preflight(run, harness, memory, task, of, inert=True)
    if trace.outcome.owner == "machine":
        # A coding agent that runs here, and yet never starts, has been set up wrongly.
        detail = trace.outcome.detail
        raise HarnessCrash(detail) if NO_CALL in detail else MachineError(detail)
    held_back = bool(setup.options.allow_host) and trace.outcome.detail == HELD_BACK
    if held_back and not trace.outcome.calls and of != "proposal":
        log.info(f"{HELD_BACK} So there is no estimate of this one's cost.")
    for said in {e.text for e in trace.events if isinstance(e, Noted) and e.topic == UNSENT}:
        log.warning(f"A request of the program's is refused. {said}")  # it may hide the error
    failed = [trace.outcome] if trace.outcome.owner and not held_back else []
    for outcome in failed + learner.problems:
        if outcome.stop == "broken":
            raise BrokenHarness(outcome.detail)
        if of == "proposal" and not (outcome.calls and harness.blueprint.settings.program.command):
            raise BrokenHarness(
                f"In the preflight, with placeholder replies, it ended as {outcome.stop}: "
                + outcome.detail
            )
        if outcome is trace.outcome and outcome.stop == "crashed" and not outcome.calls:
            raise HarnessCrash(outcome.detail)
        log.warning(f"On placeholder replies, the harness ends as {outcome.stop}: {outcome.detail}")
    if not (requests := trace.requests()):
        return Preflight(Amount(), trace)
    if opens:
        _check_tools(harness, brief, requests[0], of)
    guesses = []
    for each in setup.each_policy():
        sampling = each.models["policy"].resolve(requests[0].sampling)
        first = replace(requests[0], sampling=sampling, role="policy")
        _check_fit(each, first)
        guesses.append(_guess(each, brief, first))
    mean = sum(guesses, Amount()) * (1 / len(guesses))
    for role in task_set.roles:  # one that has yet to be called is taken to read as much
        first = next((c.request for c in trace.consultations() if c.event.role == role), first)
        sampling = setup.models[role].resolve(first.sampling)
        guess = _guess(setup, brief, replace(first, sampling=sampling, role=role))
        mean += guess * (1 if brief.wants_answer else 0.5)
    return Preflight(mean, trace)


def _check_tools(harness: Harness, brief: Brief, first: Request, of: Purpose) -> None:
    for idle in idle_wordings(harness.blueprint, brief.tools):
        log.warning(f"tools.toml rewords what the task that was tried does not have: {idle}")
    shown = msgspec.json.encode((first.messages, first.tools)).decode()
    names = [t.name for t in offered(harness.blueprint, brief.tools).values() if t.target]
    told = any(name in shown for name in (*names, *(tool.name for tool in brief.tools)))
    if names and not told and of != "proposal":
        log.warning("The harness does not tell the model of the tasks' tools, as `assistant` does.")


def _check_fit(setup: Setup, first: Request) -> None:
    """An episode that cannot make its first call would score zero, and look like a result."""
    while less := shorter(first):
        first = less
    tokens, usd = worst_case(setup.price_of("policy"), first)
    limits = ("tokens", tokens, setup.limits.tokens), ("usd", usd or 0, setup.limits.usd)
    for unit, worst, limit in limits:
        if limit and worst > limit:
            raise BrokenHarness(
                f"Its first call could cost {worst:g} ({unit}), over --max-episode-{unit}. Raise "
                f"that, or lower --max-reply-tokens from {first.sampling.max_tokens}."
            )


def _guess(setup: Setup, brief: Brief, first: Request) -> Amount:
    model = setup.models[first.role]
    calls, growth = (1, 1) if brief.wants_answer else (max(setup.limits.turns / 2, 1), 2)
    prompt = len(msgspec.json.encode((first.messages, first.tools))) // 4 * growth
    reply = REPLY_TOKENS + (REASONING_TOKENS if model.reasons else 0)
    usage = Usage(prompt, min(reply, first.sampling.max_tokens or reply))
    price = setup.price_of(first.role)
    return Amount(price.cost(usage) if price else 0, usage.tokens, 1) * calls


def estimate(setup: Setup, checked: Preflight, episodes: int) -> Estimate:
    whole = checked.episode * episodes
    called = *(setup.models[role] for role in ("policy", *setup.task_set.roles)), *setup.others
    usd = whole.usd if all(each.price for each in called) else None
    counts = episodes, round(whole.calls), round(whole.tokens)
    requests, end = checked.trace.requests(), checked.trace.outcome
    shown = (requests[0].messages, end.label) if requests and end else ((), None)
    said = ASSUMPTIONS + (BATCHED if setup.options.batch else "")
    return Estimate(*counts, usd, said + (PLACEHOLDERS if end and end.roles else ""), *shown)


def total(estimates: Sequence[Estimate]) -> Estimate:
    dollars = [each.cost_usd for each in estimates]
    return Estimate(
        sum(each.episodes for each in estimates),
        sum(each.model_calls for each in estimates),
        sum(each.tokens for each in estimates),
        None if None in dollars else sum(filter(None, dollars)),
        ASSUMPTIONS + (BATCHED if estimates and BATCHED in estimates[0].assumptions else ""),
        estimates[0].prompt if estimates else (),
        estimates[0].label if estimates else None,
    )


def warn_of_budget(options: Options, guess: Estimate) -> None:
    if option := Amount(guess.cost_usd or 0, guess.tokens, guess.model_calls).over(cap_of(options)):
        log.warning(
            f"{option} may not cover all {guess.episodes} episodes. --dry-run shows the estimate."
        )
