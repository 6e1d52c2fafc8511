"""SkillRL (arXiv 2602.08234): the SkillBank. The recipe `baselines` trains a model with it."""

import re
from functools import cache
from statistics import fmean

FILE = "skills.json"
SKILL = r"^[^A-Za-z\n]*(general|task)\W*\|([^|\n]+)\|([^|\n]+)\|([^|\n]+)"


@cache
def variables(state):
    general, own = split(state.load(FILE, []), state.brief.task_type)
    ranked = state.rank(state.goal, (f"{s['title']} {s['principle']} {s['when']}" for s in own))
    return {"skills": general + [own[n] for n, _ in ranked[: state.settings.vars["retrieved"]]]}


async def learn(state, episodes, may_call):
    settings, skills = state.settings.vars, state.load(FILE, [])
    played = [episode for episode in episodes if may_call and episode.score is not None]
    for kind in sorted({episode.brief.task_type for episode in played}):
        shown = [episode for episode in played if episode.brief.task_type == kind]
        if settings["evolve"]:
            if fmean(episode.score for episode in shown) >= settings["threshold"]:
                continue
            shown = [episode for episode in shown if episode.score < 1]
        general, own = split(skills, kind)
        room = settings["most_general"] - len(general)
        reply = await state.consult(
            "distil.md.j2", episodes=shown[:10], skills=general + own, room=room
        )
        titles = {skill["title"].lower() for skill in general + own}
        if not (found := re.findall(SKILL, reply, re.I | re.M)) and not re.match(
            r"\W*none", reply, re.I
        ):
            state.note("refused", "The reply has no skill.")
        for scope, *parts in found[: settings["most_added"]]:
            skill = dict(zip(("title", "principle", "when"), map(str.strip, parts), strict=True))
            if skill["title"].lower() not in titles:
                titles.add(skill["title"].lower())
                is_general = scope.lower() == "general" and room > 0
                room -= is_general
                skills.append(skill | {"task_type": None if is_general else kind})
        state.save(FILE, skills)


def split(skills, kind):
    return ([skill for skill in skills if skill["task_type"] == own] for own in (None, kind))
