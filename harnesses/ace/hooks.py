"""ACE (arXiv 2510.04618). No model rewrites the playbook: code merges each delta into it."""

import re
from difflib import SequenceMatcher
from functools import cache

FILE = "playbook.json"
BULLET = r"^ *(?:(?:[-*]|\d+\.) +|(?=\[[A-Za-z]+\]))(?:\[(\w+)\]:? *)?(\S.*)"
EMPTY = {"bullets": [], "count": 0}


@cache
def variables(state):
    return {"playbook": written(state, state.load(FILE, EMPTY)["bullets"])}


def action(state, text):
    if state.learning:
        state.note("reasoning", state.reply.text)


async def learn(state, episodes, may_call):
    book = state.load(FILE, EMPTY)
    for episode in (each for each in episodes if may_call and each.score is not None):
        thoughts = [text for topic, text in episode.notes if topic == "reasoning"]
        cited = set(ids_in(" ".join(thoughts)))
        used = [each for each in book["bullets"] if each["id"] in cited] or book["bullets"]
        reflection = await state.consult(
            "reflect.md.j2", episode=episode, thoughts=thoughts, bullets=written(state, used)
        )
        count_tags(used, reflection)
        delta = await state.consult(
            "curate.md.j2",
            episode=episode,
            reflection=reflection,
            playbook=written(state, book["bullets"]),
        )
        grow(state, book, delta)
        refine(state, book["bullets"])
        state.save(FILE, book)


def ids_in(text):
    return re.findall(r"\bb\d+\b", text)


def count_tags(bullets, reflection):
    for tag in ("helpful", "harmful"):
        lines = re.findall(rf"^\W*{tag}\W*:(.*)", reflection, re.IGNORECASE | re.MULTILINE)
        for bullet in bullets:
            bullet[tag] += bullet["id"] in ids_in(" ".join(lines))


def grow(state, book, delta):
    settings, sections = state.settings.vars, state.settings.vars["sections"]
    if re.fullmatch(r"\W*none\W*", delta, re.IGNORECASE):
        return
    if not (added := re.findall(BULLET, delta, re.MULTILINE)):
        state.note("refused", "The reply has no bullet.")
    for section, text in added[: settings["most_added"]]:
        likeness = (SequenceMatcher(None, text, each["text"]).ratio() for each in book["bullets"])
        if all(ratio < settings["alike"] for ratio in likeness):
            book["count"] += 1
            section = section.lower() if section.lower() in sections else sections[0]
            bullet = {"id": f"b{book['count']}", "section": section, "text": text}
            book["bullets"].append(bullet | {"helpful": 0, "harmful": 0})


def refine(state, bullets):
    while len(written(state, bullets)) > state.settings.vars["most_chars"]:
        bullets.remove(min(bullets, key=lambda each: each["helpful"] - each["harmful"]))


def written(state, bullets):
    return state.render("playbook.md.j2", bullets=bullets)
