"""Shortens the game's wording, exactly as `compact-bpe` does."""

import re

NAME = r"[a-z]+ \d+"


def variables(state):
    return {"turns": _turns(state.steps[-state.settings.context.history :])}


def observation(state, text):
    """The game's sentences in a few words. A command that simply worked needs none."""
    if room := re.search(r"around you, you see (.*)", text):
        return " ".join(f"{kind} {max(numbers)}" for kind, numbers in _kinds(room[1]).items())
    if listing := re.search(r"you see (.*)", text):
        kinds = (" ".join([kind, *map(str, own)]) for kind, own in _kinds(listing[1]).items())
        return f"see {' '.join(kinds) or 'nothing'}"
    if "carrying" in text:
        return f"holding {''.join(re.findall(NAME, text)) or 'nothing'}"
    return "failed" if "Nothing happens" in text else "closed" if "is closed" in text else ""


def _kinds(text):
    kinds = {}
    for kind, number in map(str.split, re.findall(NAME, text)):
        kinds.setdefault(kind, []).append(int(number))
    return kinds


def _turns(steps):
    """Each action with its result. Only the latest list of things is worth its length."""
    latest = next((step for step in reversed(steps) if step.result.startswith("see ")), None)
    return [
        (
            " ".join(step.action.split()),
            "" if step.result.startswith("see ") and step is not latest else step.result,
        )
        for step in steps
    ]
