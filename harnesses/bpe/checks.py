"""Completion checks. They can send the agent back to work, and never set the score."""


def before_finish(state, answer):
    if state.steps and state.steps[-1].kind == "rejected":
        return None  # it has been told, and insists
    if state.brief.domain == "alfworld":
        return "The game would have ended if the task were complete. To give up, finish again."
    if answer is None and (unfinished := state.progress.unfinished()):
        subgoals = "; ".join(subgoal.text for subgoal in unfinished)
        return f"Your plan still has open subgoals: {subgoals}. Do them, or update the plan."
    return None


def each_turn(state):
    recent = [(step.action, step.result) for step in state.steps[-3:]]
    if len(recent) == 3 and len(set(recent)) == 1:
        return "Your last three actions were the same, with the same result. Try something else."
    return None
