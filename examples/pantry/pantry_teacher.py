"""A scripted teacher and consolidator. It reads only the prompt, and uses meta-actions freely."""

import json
import re
from random import Random


def reply(request, seed):
    text = request.messages[-1].content
    return consolidate(text) if request.role == "consolidator" else act(text, Random(seed))


def act(text, chance):
    thing = re.search(r"Fetch the (\w+)", text)[1]
    steps = re.findall(r"^> (.*)", text, re.MULTILINE)
    searched = [step.split()[1] for step in steps if step.startswith("search")]
    spare = len(steps) < 4
    if "You see" in text:
        noting = spare and steps[-1].startswith("search") and chance.random() < 0.6
        return f"note {thing} {searched[-1]}" if noting else f"take {thing}"
    if not steps and chance.random() < 0.3:
        return f"commit find {thing}"
    if not searched and "recall" not in steps and chance.random() < 0.7:
        return "recall"
    if len(steps) < 3 and searched and steps[-1] != "track" and chance.random() < 0.3:
        return "track"
    recalled = re.findall(rf"{thing} was in the (\w+)", text)
    listed = re.search(r"Places: (.*)\.", text)[1].split(", ")
    return f"search {next(place for place in recalled + listed if place not in searched)}"


def consolidate(text):
    """One lesson a thing: where it was last noted."""
    ids = {thing: int(id) for id, thing in re.findall(r"lesson (\d+): (\w+)", text)}
    edits = [
        {"op": "update", "id": ids[thing], "text": f"{thing} was in the {place}"}
        if thing in ids
        else {"op": "add", "category": "search", "text": f"{thing} was in the {place}"}
        for thing, place in dict(re.findall(r"note: (\w+) (\w+)$", text, re.MULTILINE)).items()
    ]
    return json.dumps({"edits": edits})
