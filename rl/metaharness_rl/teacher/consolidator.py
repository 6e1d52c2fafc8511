"""The teacher as consolidator: it counts where each kind of thing was found."""

import json
import re
from collections import Counter, defaultdict


def edits(prompt: str) -> str:
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for thing, place in re.findall(r"^found (\w+) (\w+)$", prompt, re.MULTILINE):
        found[thing][place] += 1
    ids = {}
    for id, thing, counts in re.findall(r"^lesson (\d+) (\w+): (.*)", prompt, re.MULTILINE):
        if thing in found:
            ids[thing] = int(id)
            found[thing].update({place: int(n) for place, n in re.findall(r"(\w+) (\d+)", counts)})
    changes = []
    for thing, places in found.items():
        text = f"{thing}: {', '.join(f'{place} {n}' for place, n in places.most_common())}"
        if thing in ids:
            changes.append({"op": "update", "id": ids[thing], "text": text})
        else:
            changes.append({"op": "add", "category": "search", "text": text})
    return json.dumps({"edits": changes})
