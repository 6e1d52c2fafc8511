"""A scripted policy for `migration` under `long-bpe`. It proves mechanics, never quality.

It remembers nothing between requests. Each reply comes from the facts in the prompt and the turns
since the last `keep`, so a win shows that the prompt held all that the job needed.
"""

import json
import re
from collections.abc import Generator
from datetime import datetime
from typing import Any

Work = Generator[str, str, Any]  # gives actions, and is sent their results
Row = dict[str, Any]


def reply(prompt: str) -> str:
    turns, _, state = prompt.partition("\nYour facts, the latest first:\n")
    facts = dict(re.findall(r"^(.+): (.+)$", state.partition("\n\n")[0], re.MULTILINE))
    steps = re.findall(r"^Turn \d+: (\S+).*?\nResult: (.*?)\n$", turns, re.MULTILINE | re.DOTALL)
    since = max((n + 1 for n, (verb, _) in enumerate(steps) if verb == "keep"), default=0)
    work = _stage(facts)
    action = next(work)
    for _, result in steps[since:]:
        action = work.send(result)
    return f"<action>{action}</action>"


def _stage(facts: dict[str, str]) -> Work:
    """One page's work, which ends by keeping the next position."""
    stage, _, position = facts.get("next", "listing").partition(" ")
    held = [key.split()[1] for key in facts if key.startswith("held ")]
    if stage == "listing":
        kept = yield from _listing(position, facts.get("last page", "").split())
    elif stage == "archive":
        kept = yield from _archive(int(position))
    elif held:
        yield from _store([(yield from _record(held[0]))])
        kept = [f"held {held[0]}:"]
    else:
        yield "finish"
    yield "keep " + "\n".join(kept)


def _listing(cursor: str, done: list[str]) -> Work:
    _, *lines, end = yield from _send(f"GET /legacy/customers?cursor={cursor}")
    rows, held = [], []
    for fields in (line.split("|") for line in lines):
        if len(fields) == 2:
            held.append(f"held {fields[0]}: not moved yet")
        elif fields[1].endswith("(cut)"):
            rows.append((yield from _record(fields[0])))
        elif fields[0] not in done:
            rows.append(_row(*fields))
    yield from _store(rows)
    following = f"listing {end.split()[-1]}" if end.startswith("next") else "archive 0"
    ids = " ".join(line.partition("|")[0] for line in lines)
    return [*held, f"last page: {ids}", f"next: {following}"]


def _archive(page: int) -> Work:
    _, *lines = yield from _send(f"GET /legacy/archive.dat?p={page}")
    if not lines:
        return ["next: held"]
    rows = (line.split(";") for line in lines)
    yield from _store([_row(id, name, mail, day, cents) for day, cents, id, mail, name in rows])
    return [f"next: archive {page + 1}"]


def _record(id: str) -> Work:
    lines = yield from _send(f"GET /legacy/customer.cgi?id={id}")
    return _row(*(line.partition("=")[2] for line in lines))


def _store(rows: list[Row]) -> Work:
    request = f"POST /store/customers {json.dumps(rows, ensure_ascii=False)}"
    while not (yield from _send(request))[0].startswith("Stored"):
        if "committed" in (yield "GET /logs").splitlines()[-1]:
            return


def _send(request: str) -> Work:
    while (result := (yield request)).startswith("429"):
        yield f"WAIT {result.split()[-2]}"
    return result.splitlines()[1:]


def _row(id: str, name: str, mail: str, day: str, money: str) -> Row:
    return {
        "legacy_id": int(id),
        "name": name,
        "email": mail.lower() if "@" in mail else None,
        "joined": f"{datetime.strptime(day, '%d/%m/%Y' if '/' in day else '%Y%m%d'):%Y-%m-%d}",
        "balance_cents": int(re.sub(r"[,.)]", "", money).replace("(", "-")),
    }
