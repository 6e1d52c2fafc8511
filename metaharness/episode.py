"""The episode: the trusted side of an agent's two doors.

It counts turns, tokens, time and dollars, writes the trace, and lets only the environment score.
"""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from metaharness import errors
from metaharness.calls.caller import Calls
from metaharness.calls.gateway import Worst
from metaharness.calls.judging import settled
from metaharness.errors import EpisodeOver, MachineError
from metaharness.keys import without_keys
from metaharness.labels import is_finish
from metaharness.limits import TEXT, too_long
from metaharness.traces.events import Acted, Answered, End, Noted, Observed, Start
from metaharness.traces.writer import TraceWriter
from metaharness.types import (
    Action,
    Corpus,
    Environment,
    Files,
    Job,
    Limits,
    Lookup,
    Observation,
    Outcome,
    Owner,
    Play,
    Reply,
    Request,
    Runner,
    Spec,
    Stop,
    TaskSet,
    Usage,
)

# Any other exception, such as a spent budget, stops the run and leaves the episode unfinished.
FAILURES: dict[type[Exception], tuple[Stop, Owner]] = {
    errors.BrokenHarness: ("broken", "harness"),
    errors.HarnessCrash: ("crashed", "harness"),
    errors.ContextOverflow: ("context_overflow", "harness"),
    errors.BadRequest: ("bad_request", "harness"),
    errors.Unavailable: ("errored", "provider"),
    errors.MachineError: ("errored", "machine"),
}
LOOKUPS = 64  # in the corpus, between two actions
FREE_META_FACTOR = 4  # free meta-actions still end, at this many times the turn limit


async def run_episode(
    spec: Spec,
    harness: Files,
    memory: Files,
    task_set: TaskSet,
    environment: Environment,
    runner: Runner,
    caller: Calls,
    trace: TraceWriter,
) -> Outcome:
    limits, brief = spec.limits, without_keys(environment.brief)
    if refusal := too_long("The task", len(brief.goal) + len(brief.observation.text)):
        raise MachineError(refusal)
    trace.write(Start(spec, brief))
    job = Play(harness, memory, spec.seed, brief, limits.turns, limits.free_meta, spec.learning)
    outcome, _ = await Doors(limits, caller, trace, environment, task_set).serve(runner, job)
    if outcome.stop == "time_limit":  # the environment may still be in a step
        outcome = replace(outcome, score=0.0)
    elif outcome.stop != "errored":
        outcome = await graded(outcome, environment, caller)
    trace.write(End(outcome))
    return outcome


async def graded(outcome: Outcome, environment: Environment, caller: Calls) -> Outcome:
    try:
        grade = await settled(await environment.grade(), caller)
    except MachineError as error:
        return replace(outcome, stop="errored", score=None, owner="machine", detail=str(error))
    score = 0.0 if outcome.owner == "harness" else grade.score
    return replace(outcome, score=score, feedback=grade.feedback, label=grade.label)


class Doors:
    """The `Host` of one job. Once it has ended, both doors stay shut, whatever the agent does."""

    def __init__(
        self,
        limits: Limits,
        caller: Calls,
        trace: TraceWriter,
        environment: Environment | None = None,
        task_set: TaskSet | None = None,
    ) -> None:
        self._limits, self._caller, self._trace = limits, caller, trace
        self._environment, self._task_set = environment, task_set
        self._admissible = environment.brief.observation.admissible if environment else ()
        self._tally = Outcome("finished", None, usd=0.0)
        self._over, self._serving = False, True
        self._halt: Exception | None = None
        self._calls = self._calls_this_turn = self._lookups = self._pauses = 0
        self._waiting: dict[int, Worst] = {}  # worst cases in flight
        self._acting = asyncio.Lock()

    async def serve(self, runner: Runner, job: Job) -> tuple[Outcome, Files | None]:
        """Run a job to its end. The outcome has no score yet."""
        result = None
        try:
            async with asyncio.timeout(self._limits.seconds) as self._clock:
                result = await runner(job, self)
        except* TimeoutError:
            self._end("time_limit", "harness", f"It ran for {self._limits.seconds:g} seconds.")
        except* EpisodeOver:
            pass
        except* Exception as group:
            self._fail(group.exceptions[0])
        self._over, self._serving = True, False
        if self._halt:
            raise self._halt
        return self._tally, result

    async def complete(self, request: Request) -> Reply:
        with self._door():
            request, worst = await self._caller.prepare(request)
        with self._door():
            self._check_limits(worst)
            call = self._calls = self._calls + 1
            self._calls_this_turn += 1
            self._trace.request(call, request)
            with self._waiting_for(call, worst):
                recorded, reused = await self._caller.complete(request)
            reply = recorded.reply
            self._charge(reply.usage, recorded.usd, short=reply.finish != "stop")
            if self._over:
                raise EpisodeOver
            written = reply.text, reply.reasoning, *(each.arguments for each in reply.calls)
            if refusal := too_long("A reply", sum(map(len, written))):
                self._leave("token_limit", detail=refusal)
            traced = replace(reply, prompt_ids=())  # they repeat the prompt; replies/ has them
            self._trace.write(Answered(call, traced, recorded.usd, reused))
            if request.role == "policy" and (diagnosis := _reasoning_only(reply)):
                self._leave("reasoning_only", "harness", diagnosis)
            return reply

    async def act(self, action: Action) -> Observation:
        async with self._acting:
            with self._door():
                if self._environment is None:
                    raise errors.BrokenHarness("`learn` has no environment to act in.")
                if action.kind == "lookup":
                    return await self._look_up(action.text)
                if action.kind == "stop":
                    self._leave("stopped", detail=action.text)
                if action.kind == "command" and is_finish(action.text, self._admissible):
                    action = Action("finish", action.text)
                turn = self._tally.turns + 1
                meta = self._tally.meta_actions + (action.kind == "meta")
                self._tally = replace(self._tally, turns=turn, meta_actions=meta)
                self._calls_this_turn = self._lookups = 0
                self._trace.write(Acted(turn, action))
                seen = Observation(action.result, self._admissible)
                if action.kind == "command":
                    timed = self._task_set and self._task_set.timed
                    with self._clock_stopped() if timed else nullcontext():
                        seen = _fit_to_pass(await self._environment.step(action.text))
                    self._admissible = seen.admissible
                    self._trace.write(Observed(turn, seen))
                if seen.done or action.kind == "finish":
                    self._leave("done" if seen.done else "finished")
                charged = turn - meta if self._limits.free_meta else turn
                if max(charged, turn / FREE_META_FACTOR) >= self._limits.turns:
                    self._leave("turn_limit")
                return seen

    def note(self, topic: str, text: str) -> None:
        if self._serving:
            try:
                self._trace.write(Noted(topic, text))
            except OSError as error:
                self._fail(error)

    async def _look_up(self, text: str) -> Observation:
        """It costs no turn, and shows in the trace as a note."""
        try:
            lookup = msgspec.json.decode(text, type=Lookup)
        except msgspec.DecodeError as error:
            raise errors.HarnessCrash(f"A look-up is malformed: {error}") from None
        self._lookups += 1
        if self._lookups > LOOKUPS:
            self._leave("call_limit", detail=f"It made over {LOOKUPS} look-ups in one turn.")
        found = await require_corpus(self._task_set).search(lookup)
        self.note("lookup", "\n".join([text, *(repr(each.problem[:80]) for each in found)]))
        return Observation(msgspec.json.encode(found).decode())

    def _charge(self, usage: Usage, usd: float | None, short: bool = False) -> None:
        tally = self._tally
        total = None if tally.usd is None or usd is None else tally.usd + usd
        self._tally = replace(
            tally,
            calls=tally.calls + 1,
            short_replies=tally.short_replies + short,
            usage=tally.usage + usage,
            usd=total,
        )

    def _check_limits(self, worst: Worst) -> None:
        limits, tally, pending = self._limits, self._tally, [worst, *self._waiting.values()]
        if self._calls_this_turn >= limits.calls_per_turn:
            self._leave("call_limit")
        if tally.usage.tokens + sum(tokens for tokens, _ in pending) > (limits.tokens or math.inf):
            self._leave("token_limit")
        if (tally.usd or 0) + sum(usd or 0 for _, usd in pending) > (limits.usd or math.inf):
            self._leave("cost_limit")

    @contextmanager
    def _waiting_for(self, call: int, worst: Worst) -> Iterator[None]:
        self._waiting[call] = worst
        try:
            with self._clock_stopped():
                yield
        except asyncio.CancelledError:  # the agent walked away from a call that it is charged for
            self._charge(Usage(input_tokens=worst[0]), worst[1])
            raise
        finally:
            del self._waiting[call]

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        if not self._pauses and not self._clock.expired():
            self._seconds_left = (self._clock.when() or 0) - now()
            self._clock.reschedule(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not (self._pauses or self._over or self._clock.expired()):
                self._clock.reschedule(now() + self._seconds_left)

    @contextmanager
    def _door(self) -> Iterator[None]:
        """An agent never sees the host's errors, so it cannot swallow one."""
        if self._over:
            raise EpisodeOver
        try:
            yield
        except Exception as error:
            self._fail(error)
            raise EpisodeOver from error

    def _fail(self, error: Exception) -> None:
        for kind, (stop, owner) in FAILURES.items():
            if isinstance(error, kind):
                return self._end(stop, owner, str(error))
        self._halt, self._over = self._halt or error, True
        return None

    def _end(self, stop: Stop, owner: Owner | None = None, detail: str = "") -> None:
        if not self._over:
            self._tally = replace(self._tally, stop=stop, owner=owner, detail=detail)
        self._over = True

    def _leave(self, stop: Stop, owner: Owner | None = None, detail: str = "") -> NoReturn:
        self._end(stop, owner, detail)
        raise EpisodeOver


def require_corpus(task_set: TaskSet | None) -> Corpus:
    if not (task_set and task_set.corpus):
        raise errors.BrokenHarness("The harness retrieves, which needs math: tasks and --corpus.")
    return task_set.corpus


def _fit_to_pass(seen: Observation) -> Observation:
    if refusal := too_long("The observation", len(seen.text)):
        seen = replace(seen, text=f"{seen.text[:TEXT]}\n[{refusal} The rest is left out.]")
    return without_keys(seen)


def _reasoning_only(reply: Reply) -> str | None:
    if reply.text.strip() or reply.calls or not (reply.reasoning or reply.usage.reasoning_tokens):
        return None
    if reply.finish == "length":
        return "Reasoning used the whole reply limit. Raise max_tokens, or lower reasoning_effort."
    return "The reply is empty but for its reasoning. Check the server's reasoning parser."
