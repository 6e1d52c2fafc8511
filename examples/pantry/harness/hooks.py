from metaharness import Message

EXAMPLE = [
    Message("user", "Fetch the jam. Places: box, tin."),
    Message("assistant", "search box"),
    Message("user", "You see the jam."),
    Message("assistant", "take jam"),
]


def messages(state, messages):
    return [messages[0], *EXAMPLE, *messages[1:]] if state.settings.vars["example"] else None


def tool_track(state):
    searched = [step.action.split()[-1] for step in state.steps if step.result == "Empty."]
    return f"Empty: {', '.join(searched) or 'none'}."
