"""A trace, turn by turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from metaharness.core.types import Action, Request, ToolCall
from metaharness.traces.events import Acted, Answered, Asked, Consulted, Noted, Observed
from metaharness.traces.reader import Trace


@dataclass
class ModelCall:
    request: Request
    answer: Answered | None = None


@dataclass
class TraceTurn:
    number: int
    calls: list[ModelCall] = field(default_factory=list)
    notes: list[Noted] = field(default_factory=list)
    consulted: list[Consulted] = field(default_factory=list)  # for its result
    action: Action | None = None  # None if the episode ended first
    tool_call: ToolCall | None = None  # the one that asked for the action
    result: str = ""

    @property
    def stamp(self) -> str:
        """It changes whenever the turn of an unfinished trace grows."""
        answers = sum(call.answer is not None for call in self.calls)
        events = len(self.calls) + answers + len(self.notes) + len(self.consulted)
        return str(events + bool(self.action) + bool(self.result))

    @property
    def tokens(self) -> int:
        return sum(call.answer.reply.usage.tokens for call in self.calls if call.answer)

    @property
    def usd(self) -> float | None:
        dollars = [call.answer.usd for call in self.calls if call.answer]
        return None if None in dollars else sum(filter(None, dollars))


def turns_of(trace: Trace) -> list[TraceTurn]:
    turns, calls, requests = [TraceTurn(1)], dict[int, ModelCall](), iter(trace.requests())
    unused: list[ToolCall] = []
    for event in trace.events:
        match event:
            case Asked():
                calls[event.call] = ModelCall(next(requests))
                turns[-1].calls.append(calls[event.call])
            case Answered() if event.call in calls:
                calls[event.call].answer, unused = event, list(event.reply.calls)
            case Noted():
                turns[-1].notes.append(event)
            case Acted():
                turns[-1].action, turns[-1].result = event.action, event.action.result
                turns[-1].tool_call = unused.pop(_asking(unused, event.action)) if unused else None
                turns.append(TraceTurn(len(turns) + 1))
            case Consulted(grading=False) if len(turns) > 1:
                turns[-2].consulted.append(event)
            case Observed() if len(turns) > 1:
                turns[-2].result = event.observation.text
    return turns if turns[-1].calls or turns[-1].notes else turns[:-1]


def _asking(calls: list[ToolCall], action: Action) -> int:
    """Calls are run in order, but an answer is turned down for any one of them."""
    named = (n for n, call in enumerate(calls) if call.name == action.text.partition(" ")[0])
    return next(named, 0) if action.kind in ("invalid", "rejected") else 0


def said_and_seen(trace: Trace) -> Iterator[str]:
    """The task's text, the replies, the actions and their results. Prompts repeat, so not those."""
    if brief := trace.start.brief:
        yield from (brief.goal, brief.observation.text)
    for event in trace.events:
        match event:
            case Answered(reply=reply):
                calls = (f"{call.name}({call.arguments})" for call in reply.calls)
                yield from (reply.reasoning, reply.text, *calls)
            case Acted(action=action):
                yield from (action.text, action.result)
            case Observed():
                yield event.observation.text


def parting_turn(first: list[TraceTurn], second: list[TraceTurn]) -> int | None:
    """The first turn whose action or result differs."""
    deeds = ([(t.action, t.result) for t in turns if t.action] for turns in (first, second))
    return next((n for n, (a, b) in enumerate(zip_longest(*deeds), 1) if a != b), None)
