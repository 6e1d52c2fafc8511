"""The rules of today's models, on any protocol, from their SDKs' types and their makers' docs.

Claude from 5 on thinks by default, declines to write its reasoning out, and binds a thinking block
to all that came before it. It and GPT from 5.6 on cache only what is marked.
"""

import json
import re
from dataclasses import replace
from itertools import accumulate

from tests.mocks.script import Answer, check, signature, tokens

MARKS = "cache_control", "prompt_cache_breakpoint"
LOOK_BACK = 20  # Claude's blocks from a mark, with that one; OpenAI's messages, in implicit mode


def is_claude(model):
    return bool(re.search(r"claude-[a-z]+-[5-9]", model))


def is_gpt(model):
    return bool(re.search(r"gpt-(5\.[6-9]|6)", model))


def least_cached(model):
    """In tokens."""
    return 512 if is_claude(model) and not model.endswith("claude-sonnet-5") else 1024


def _turns(body):
    """Each a list of (a block without its mark, whether it had one)."""
    yield [(body.get("tools"), False)]
    told = body.get("system") or body.get("instructions")
    system = [{"role": "system", "content": told}] if told else []
    said = body.get("messages", body.get("input"))
    for message in (*system, *([{"content": said}] if isinstance(said, str) else said)):
        content = message.get("content") or message.get("output") or []
        blocks = [{"text": content}] if isinstance(content, str) else content
        rest = {k: v for k, v in message.items() if k not in ("content", "output")}
        own = [
            (
                {k: v for k, v in b.items() if k not in (*MARKS, "type")},
                not b.keys().isdisjoint(MARKS),
            )
            for b in blocks
        ]
        yield [(rest, False), *own]


def _text(blocks):
    return "".join(json.dumps(block, sort_keys=True) for block, _ in blocks)


def prefix_of(body):
    return "".join(map(_text, _turns(body)))


def enforce(request):
    body, before = request.body, ""
    budget = body.get("thinking", {}).get("budget_tokens", 0)
    check(budget < (request.max_tokens or 1), "`max_tokens` must be greater than `budget_tokens`.")
    if is_gpt(request.model) and request.protocol == "chat" and request.tools:
        message = (
            "Function tools with reasoning_effort are not supported. Please use /v1/responses."
        )
        check(body.get("reasoning_effort") == "none", message, "reasoning_effort")
    for turn in _turns(body) if is_claude(request.model) else ():
        blocks = [block for block, _ in turn if isinstance(block, dict)]
        for each in (*blocks, *(d for b in blocks for d in b.get("reasoning_details", ()))):
            if "signature" in each:
                bound = each["signature"] == signature(
                    before + each.get("thinking", each.get("text"))
                )
                check(bound, "Invalid `signature`. The block is bound to a different conversation.")
        before += _text(turn)


def answered(answer, request, cache):
    """`answer` has been served. `cache` is the server's set of prefixes."""
    if is_claude(request.model) and answer.finish != "refusal":
        if any("<think>" in text for role, text in request.messages if role != "tool"):
            counts = {"input_tokens": answer.input_tokens, "output_tokens": 1}
            return Answer(
                finish="refusal", category="reasoning_extraction", version=answer.version, **counts
            )
        thought = answer.reasoning or "Let me see."
        answer = replace(answer, reasoning=thought, signed_after=prefix_of(request.body))
    if not (is_claude(request.model) or is_gpt(request.model)):
        return answer
    return replace(answer, **billed(request.model, request.body, cache))


def billed(model, body, cache):
    """A prefix is written only at a mark, and only from the model's minimum on. None expires."""
    turns = [*_turns(body)]
    blocks = [block for turn in turns for block in turn]
    prefixes = [*accumulate((_text([block]) for block in blocks), initial=model)]
    marks = [n for n, (_, marked) in enumerate(blocks, 1) if marked]
    if is_claude(model):
        sought = {n - back for n in marks for back in range(min(LOOK_BACK, n))}
    else:
        sought = {*marks[:2], *marks[-80:]}
        if body.get("prompt_cache_options", {}).get("mode") != "explicit":
            sought |= {*[*accumulate(map(len, turns))][-1 - LOOK_BACK :]}  # messages' ends
            marks.append(len(blocks))
    read = max((tokens(prefixes[n]) for n in sought if signature(prefixes[n]) in cache), default=0)
    written = [prefixes[n] for n in marks[-4:] if tokens(prefixes[n]) >= least_cached(model)]
    cache.update(map(signature, written))
    wrote = max([read, *map(tokens, written)]) - read
    whole = tokens(prefixes[-1])
    return {"input_tokens": whole, "cached_tokens": read, "cache_write_tokens": wrote}
