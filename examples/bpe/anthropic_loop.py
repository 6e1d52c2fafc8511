"""BPE in a loop on the Anthropic SDK. Run it again, and the agent finds its state in .bpe.

python examples/bpe/anthropic_loop.py MODEL "Find out what we are short of, and keep it."
"""

import sys

from anthropic import Anthropic

from metaharness.bpe import BPE

STOCK = {  # a tool of your own
    "name": "stock",
    "description": "Count what is in the store.",
    "input_schema": {"type": "object"},
}

model, task = sys.argv[1:]
client, bpe = Anthropic(), BPE()
tools = [STOCK, *bpe.tools("anthropic")]
messages = [{"role": "user", "content": task}]

for _ in range(50):
    reply = client.messages.create(
        model=model, max_tokens=4096, system=bpe.instructions, messages=messages, tools=tools
    )
    results = []
    for call in (block for block in reply.content if block.type == "tool_use"):
        result = "bolts: 400, nuts: 3" if call.name == "stock" else bpe.call(call.name, call.input)
        results.append({"type": "tool_result", "tool_use_id": call.id, "content": result})
    if not results:
        break
    messages.append({"role": "assistant", "content": reply.content})
    messages.append({"role": "user", "content": results})

print("".join(block.text for block in reply.content if block.type == "text"))
