"""The four meta-actions with views of a few words, and the wording of `compact-react`."""

import re

NAME = r"[a-z]+ \d+"


def variables(state):
    history = state.settings.context.history
    commands = [step.turn for step in state.steps if step.kind != "meta"][-history:]
    start = commands[0] - 1 if len(commands) == history else 0
    turns = _turns(state.steps[start:][-2 * history :])
    if state.settings.bpe.mode == "always":
        things = [word for word in re.findall(r"\w+", state.goal) if _lesson(state, word)]
        if things:  # a goal names the thing to fetch first, and then perhaps a lamp
            tool_recall(state, things[-1 if state.belief.holding else 0])
        # Belief stands in for the list of things, and for the places that have been searched.
        turns = [(action, "" if result.startswith("see ") else result) for action, result in turns]
        turns.append(("belief", _known(state)))
        room = _unsearched(state) or _room(state)
    else:
        turns[:-1] = [(action, result.split(" unsearched ")[0]) for action, result in turns[:-1]]
        room = _room(state)
    return {
        "plan": " ".join(subgoal.text for subgoal in state.progress.unfinished()),
        "recalled": state.scratch.get("recalled"),
        "room": _counted(room),
        "turns": turns,
    }


def tool_track(state):
    return f"{_known(state)} unsearched {_counted(_unsearched(state)) or 'nothing'}"


def tool_commit(state, subgoal):
    """A new subgoal closes the one before it."""
    for earlier in state.progress.unfinished():
        state.progress.commit(str(earlier.number), "done")
    if words := re.findall(r"[a-z]+", subgoal):
        state.progress.commit(" ".join(words), "doing")
    return ""


def tool_recall(state, query):
    if not (lesson := _lesson(state, query)):
        return "failed"
    if query != state.scratch.get("recalled"):
        state.note("recalled", str(lesson.id))
    found, room = _kinds(lesson.text), _room(state)
    # Finds for each place of a kind: twenty drawers take twenty times as long as one desk.
    order = sorted(room, key=lambda kind: (-(sum(found.get(kind, ())) + 0.5) / room[kind], kind))
    state.scratch |= {"recalled": query, "room": {kind: room[kind] for kind in order}}
    return ""


def tool_note(state, insight):
    """Only what the agent has seen, or has just picked up, is passed on."""
    belief = state.belief
    for name in belief.here:
        things = _kinds(" ".join([*belief.places[name].objects, belief.holding or ""]))
        if insight in (f"{thing} {name.split()[0]}" for thing in things):
            state.note("insight", insight)
            return ""
    return "failed"


def _known(state):
    """Belief, for the kinds of thing that the goal names."""
    belief, words, seen = state.belief, re.findall(r"\w+", state.goal), {}
    for name in [*belief.places, *reversed(belief.here)]:  # the nearest is written last, and stays
        kind, number = name.split()
        if not ("two" in words and kind in words and number == "1"):  # where a pair is gathered
            seen |= {x.split()[0]: f"{x} {name}" for x in sorted(belief.places[name].objects)}
    held = belief.holding or "nothing"
    sightings = [f"seen {seen[word]}" for word in words if word in seen.keys() - held.split()]
    return " ".join([f"holding {held}", *sorted(belief.states.get(held, ())), *sightings])


def _unsearched(state):
    """The highest number of each kind of place that has not been looked into."""
    left = _kinds(" ".join(name for name, own in state.belief.places.items() if not own.searched))
    return {kind: max(left[kind]) for kind in _room(state) if kind in left}


def _counted(places):
    return " ".join(f"{kind} {number}" for kind, number in places.items())


def _lesson(state, thing):
    return next((each for each in state.bank.lessons if each.text.startswith(f"{thing}:")), None)


def _room(state):
    """How many places there are of each kind, in the order of the latest recall."""
    listed = {kind: numbers[0] for kind, numbers in _kinds(state.opening).items()}
    return state.scratch.get("room", listed)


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
