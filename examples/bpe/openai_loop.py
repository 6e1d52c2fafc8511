"""BPE in a loop on the OpenAI SDK. Run it again, and the agent finds its state in .bpe.

python examples/bpe/openai_loop.py gpt-6.2-sol "Find out what we are short of, and keep it."
"""

import sys

from openai import OpenAI

from metaharness.bpe import BPE

STOCK = {  # a tool of your own
    "name": "stock",
    "description": "Count what is in the store.",
    "parameters": {"type": "object", "properties": {}},
}

model, task = sys.argv[1:]
client, bpe = OpenAI(), BPE()
tools = [{"type": "function", "function": STOCK}, *bpe.tools("openai")]
messages = [{"role": "system", "content": bpe.instructions}, {"role": "user", "content": task}]

for _ in range(50):
    response = client.chat.completions.create(model=model, messages=messages, tools=tools)
    reply = response.choices[0].message
    messages.append(reply.to_dict())
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        if call.function.name == "stock":
            result = "bolts: 400, nuts: 3"
        else:
            result = bpe.call(call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(reply.content)
