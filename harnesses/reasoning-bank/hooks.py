"""ReasoningBank (arXiv 2509.25140). It never sees a score or a label, and only appends."""

import re
from functools import cache

FILE = "strategies.json"
FIELDS = "title", "description", "content"
ITEM = r"\s+".join(rf"^[^A-Za-z\n]*{field}\b[ :*]*\s*(.+)" for field in FIELDS)


@cache
def variables(state):
    bank = state.load(FILE, [])
    ranked = state.rank(state.goal, (each["goal"] for each in bank))
    found = [bank[position] for position, _ in ranked[: state.settings.vars["retrieved"]]]
    return {"strategies": [item for each in found for item in each["items"]]}


async def learn(state, episodes, may_call):
    bank = state.load(FILE, [])
    for episode in (each for each in episodes if may_call and each.score is not None):
        verdict = await state.consult("judge.md.j2", role="policy", episode=episode)
        won = bool(re.search(r"verdict\W*success", verdict, re.IGNORECASE))
        reply = await state.consult("distil.md.j2", episode=episode, won=won)
        found = re.findall(ITEM, reply, re.IGNORECASE | re.MULTILINE)
        if items := [dict(zip(FIELDS, item, strict=True)) for item in found]:
            source = {"task": episode.task, "goal": episode.brief.goal, "judged_won": won}
            bank.append(source | {"items": items[: state.settings.vars["most_items"]]})
            state.save(FILE, bank)
        else:
            state.note("refused", "The reply has no strategy.")
