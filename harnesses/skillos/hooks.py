"""SkillOS (arXiv 2605.06614). The recipe `baselines` trains the curator."""

import json
import re
from functools import cache

FOLDER = "skills/"


@cache
def variables(state):
    return {"skills": related(state, state.goal)}


async def learn(state, episodes, may_call):
    for episode in (each for each in episodes if may_call and each.score is not None):
        verdict = await state.consult("judge.md.j2", role="policy", episode=episode)
        won = bool(re.search(r"verdict\W*success", verdict, re.IGNORECASE))
        given = {"episode": episode, "won": won, "skills": related(state, episode.brief.goal)}
        reply = await state.consult("curate.md.j2", **given)
        calls = calls_in(reply)
        done = [call for call in calls or () if carry_out(state.memory, call)]
        if calls is None or len(done) < len(calls):
            state.note("refused", "A call of the curator could not be carried out.")

        # What GRPO adds to the reward of later tasks. Doing nothing earns none of it.
        size = sum(map(len, skills(state.memory)))
        terms = {
            "valid": len(done) / len(calls) if done else 0.0,
            "compression": 1 - size / len(state.render("curate.md.j2", **given)) if done else 0.0,
        }
        if "judge" in state.roles:
            written = [call for call in done if call["op"] != "delete"]
            terms["quality"] = await quality(state, episode, written) if written else 0.0
        state.note("reward", json.dumps(terms))


def skills(memory):
    return [text for name, text in sorted(memory.items()) if name.startswith(FOLDER)]


def related(state, goal):
    texts = skills(state.memory)
    return [texts[n] for n, _ in state.rank(goal, texts)[: state.settings.vars["retrieved"]]]


def calls_in(reply):
    try:
        return json.loads(reply[reply.index("[") : reply.rindex("]") + 1])
    except (ValueError, RecursionError):
        return None


def carry_out(memory, call):
    match call:
        case {"op": op, "name": str(name)} if name := "-".join(re.findall(r"\w+", name.lower())):
            path = f"{FOLDER}{name[:40]}.md"
        case _:
            return False
    if op == "delete":
        return memory.pop(path, None) is not None
    match call:
        case {"description": str(about), "body": str(body)} if about.strip() and body.strip():
            if op == ("update" if path in memory else "insert"):
                about = json.dumps(about, ensure_ascii=False)
                text = f"---\nname: {name[:40]}\ndescription: {about}\n---\n{body}\n"
                memory[path] = text.encode(errors="replace").decode()
                return True
    return False


async def quality(state, episode, calls):
    verdict = await state.consult("quality.md.j2", role="judge", episode=episode, calls=calls)
    return float(bool(re.search(r"verdict\W*good", verdict, re.IGNORECASE)))
