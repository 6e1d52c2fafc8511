"""The scripts that answer for the hosted models in the tutorials. They prove mechanics only."""

import json
import re
import runpy
import zlib
from random import Random

from tests.conftest import ROOT
from tests.mocks import Call

PANTRY = runpy.run_path(str(ROOT / "examples/pantry/pantry_teacher.py"))


def luck(request):
    return Random(zlib.crc32(f"{request.model}{request.text}".encode()))


def proposing(request, proposals):
    """The built-in proposer reads its task, makes the next of these edits, and submits it."""
    tried = sum(hypothesis.partition("\n")[0] in request.text for hypothesis, _ in proposals)
    hypothesis, edit = proposals[tried]
    return Call("submit", {"hypothesis": hypothesis}) if "tool" in dict(request.messages) else edit


def household(request):
    """It searches the places in turn, and gives up on lamps and pairs."""
    if '"edits"' in request.text:
        found = dict(re.findall(r"take (\w+) \d from (\w+)", request.text))
        lessons = [f"A {thing} can be in or on a {place}." for thing, place in found.items()]
        edits = [{"op": "add", "category": "search", "text": text} for text in lessons[:2]]
        return json.dumps({"edits": edits})
    return f"<action>{_household_action(request.messages[-1][1], request.text)}</action>"


def _household_action(text, whole):
    goal = re.search(r"Your task is to: (.*)", text)[1]
    commands = re.search(r"Admissible commands: (.*)", text)[1].split("; ")
    turn = int(re.findall(r"This is turn (\d+)", text)[-1])
    words = re.findall(r"\w+", goal)
    if "two" in words or "desklamp" in words:
        return "finish" if turn > 12 else commands[turn % len(commands)]
    if "unread lesson" in text:
        return "recall"
    if turn == 1 and "Commit a plan" in whole:
        return f"commit {goal}"

    def first(pattern):
        return next((each for each in commands if re.match(pattern, each)), None)

    if not first(r"examine \w+ \d") or not re.search("You pick up", text):
        places = sorted(set(re.findall(r"a (\w+ \d+)", text.partition("Your task")[0])))
        wanted = first(rf"take ({'|'.join(words)}) ") or first("open")
        return wanted or f"go to {places[_stride(turn, text) % len(places)]}"
    needs = {"clean": "sinkbasin", "heat|hot": "microwave", "cool|cold": "fridge"}
    for verbs, place in needs.items():
        if re.search(rf"\b({verbs})\b", goal) and f"You {verbs[:4]}" not in text:
            return first(verbs[:4]) or f"go to {place} 1"
    return first(rf"move .* to {words[-1]} ") or first("open") or f"go to {words[-1]} 1"


def _stride(turn, text):
    """The number of the place after the last one that it went to."""
    places = sorted(set(re.findall(r"a (\w+ \d+)", text.partition("Your task")[0])))
    last = re.findall(r"Turn \d+: go to (\w+ \d+)", text)
    return places.index(last[-1]) + 1 if last and last[-1] in places else turn


RULES = """\
Goods that arrived damaged go to shipping, even if the ticket asks for a refund.
A change of address goes to account. A chargeback or a reversed payment goes to fraud.
"""
TEAMS = {  # as it would guess them
    "billing": "charged|invoice|discount|tax|declined|refund|money back|bank",
    "fraud": "never ordered|stranger",
    "shipping": "arrived|tracking|courier|address",
}
HOUSE_RULES = {"shipping": "broken|dented|crushed", "account": "address", "fraud": "bank"}


def router(request):
    def adding(text):
        if "prompt.txt" not in request.text:  # the search from `zero-shot`
            return Call("write", {"path": "candidate/system.md.j2", "content": text})
        return Call("edit", {"path": "candidate/prompt.txt", "old": "Reply", "new": f"{text}Reply"})

    if "submit" in request.tools:
        rules = "State the rules that the team names do not suggest\n\nEvery failure on train is a "
        rules += "refund for damaged goods, a change of address or a chargeback."
        care = "Ask for a second reading", adding("Read the ticket twice.\n")
        return proposing(request, [(rules, adding(RULES)), care])
    known = (HOUSE_RULES.items() if RULES in request.text else (), TEAMS.items())
    ticket = request.messages[-1][1].partition("Possible answers")[0]
    fitting = (team for rules in known for team, words in rules if re.search(words, ticket))
    return next(fitting, "account")


def desk(request):
    if "submit" in request.tools:
        text = '[cancel]\nhandler = "environment"\n'
        text += 'description = "Cancel an order. Call status first, and never cancel if shipped."\n'
        write = Call("write", {"path": "candidate/tools.toml", "content": text})
        return proposing(request, [("Put the policy in the description of `cancel`", write)])
    if not request.tools:  # the customer
        order = re.search(r"order (\d+)", request.text)[1]
        heard = [text for role, text in request.messages if role == "user"][-1]
        if "number" in heard:
            return f"It is order {order}."
        return "I would like to cancel an order." if "help" in heard else "All right. STOP"
    (role, last), said = request.messages[-1], re.findall(r"It is order (\d+)", request.text)
    if not said:
        return "What is the order's number?"
    careful = (
        "Call status first" in json.dumps(request.body["tools"]) or luck(request).random() < 0.3
    )
    if role == "user":
        return Call("status" if careful else "cancel", {"id": int(said[0])})
    if "pending" in last:
        return Call("cancel", {"id": int(said[0])})
    return "It has shipped, so I cannot cancel it." if "shipped" in last else "It is cancelled."


def pantry(request):
    """With no example of the commands, it often makes one up."""
    text = request.messages[-1][1]
    if '"edits"' in text:
        return PANTRY["consolidate"](text)
    if "Fetch the jam" not in request.text and luck(request).random() < 0.5:
        return "look around"
    return PANTRY["act"](text, luck(request))
