"""ExpeL (arXiv 2308.10144): learn from a pool of wins and losses, with no change of weights."""

import re
from functools import cache

INSIGHTS, WINS = "insights.json", "wins.json"
FIRST_VOTES, MOST_EDITS = 2, 4
EDIT = r"^[^A-Za-z\n]*(ADD|EDIT|UPVOTE|DOWNVOTE)\b[ :*#]*((?<!ADD: )\d*|)[ :*]*(.*)"


@cache
def variables(state):
    wins = nearest(state, state.goal, state.load(WINS, []))
    return {"insights": state.load(INSIGHTS, []), "wins": wins[: state.settings.vars["examples"]]}


async def learn(state, episodes, may_call):
    played = [episode for episode in episodes if episode.score is not None]
    if not (may_call and played):
        return
    new = {
        each.task: {"task": each.task, "goal": each.brief.goal, "transcript": each.transcript}
        for each in sorted(played, key=lambda each: -len(each.steps))  # a batch's shortest win
        if each.score == 1
    }
    wins = {win["task"]: win for win in state.load(WINS, [])} | new
    insights = state.load(INSIGHTS, [])
    for loss in (episode for episode in played if episode.score < 1 and wins):
        win = wins.get(loss.task) or nearest(state, loss.brief.goal, [*wins.values()])[0]
        insights = await edited(state, insights, wins=[win], loss=loss)
    fresh, size = [*new.values()], state.settings.vars["chunk"]
    for chunk in (fresh[start : start + size] for start in range(0, len(fresh), size)):
        insights = await edited(state, insights, wins=chunk, loss=None)
    state.save(WINS, [*wins.values()])
    state.save(INSIGHTS, insights)


def nearest(state, goal, wins):
    return [wins[position] for position, _ in state.rank(goal, (win["goal"] for win in wins))]


async def edited(state, insights, **episodes):
    """An insight starts with two votes, and goes when it has none. One reply touches it once."""
    reply = await state.consult("extract.md.j2", insights=insights, **episodes)
    if not (edits := re.findall(EDIT, reply, re.MULTILINE)):
        state.note("refused", "The reply has no edit.")
    unedited = {str(number): insight for number, insight in enumerate(insights, 1)}
    for edit, number, text in edits[:MOST_EDITS]:
        if edit == "ADD" and text and all(text != each["text"] for each in insights):
            insights.append({"text": text, "votes": FIRST_VOTES})
        elif edit != "ADD" and (insight := unedited.pop(number, None)):
            insight["votes"] += -1 if edit == "DOWNVOTE" else 1
            insight["text"] = text if edit == "EDIT" and text else insight["text"]
    return sorted((each for each in insights if each["votes"]), key=lambda each: -each["votes"])
