"""The four meta-actions, which connect an episode to Belief, Progress and Experience."""

from collections.abc import Callable

from metaharness.agent.state import State
from metaharness.bpe import BpeError, experience

# Topics of the trace notes that `learn` reads.
INSIGHT = "insight"
RECALLED = "recalled"


def track(state: State, query: str = "", update: str = "") -> str:
    if not update:
        return state.belief.track(query or "world")
    if not (write := getattr(state.belief, "write", None)):
        return "Not kept. This Belief follows the observations, and takes no update."
    try:
        return "\n".join([write(update), *([state.belief.track(query)] if query else [])])
    except BpeError as error:
        return f"Not kept. {error}"


def commit(state: State, subgoal: str = "", status: str = "", after: str = "") -> str:
    try:
        if subgoal or status or after:
            state.progress.commit(subgoal, status, after)
    except BpeError as error:
        return f"Not committed. {error}\n{state.progress.view()}".strip()
    return state.progress.view() or "The plan is empty."


def lessons_for(state: State, query: str = "") -> list[experience.Lesson]:
    count = state.settings.bpe.recall_count
    return state.bank.recall(query or state.goal, state.brief.task_type, count)


def recall(state: State, query: str = "") -> str:
    lessons = lessons_for(state, query)
    if lessons:
        state.note(RECALLED, " ".join(str(lesson.id) for lesson in lessons))
    return experience.view(lessons) or "No lesson matches."


def note(state: State, insight: str = "") -> str:
    state.note(INSIGHT, insight)
    return "Noted for later episodes."


HANDLERS: dict[str, Callable[..., str]] = {f.__name__: f for f in (track, commit, recall, note)}
