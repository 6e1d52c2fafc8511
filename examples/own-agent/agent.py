"""Reads a question on standard input, and prints the answer."""

import json
import sys
from pathlib import Path

from calculator import TOOL, calculate
from openai import OpenAI

client = OpenAI()
messages = [
    {"role": "system", "content": Path("prompt.txt").read_text(encoding="utf-8")},
    {"role": "user", "content": sys.stdin.read()},
]
for _ in range(8):
    response = client.chat.completions.create(model="gpt-6.2-sol", messages=messages, tools=[TOOL])
    reply = response.choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply.to_dict())
    for call in reply.tool_calls:
        try:
            result = calculate(**json.loads(call.function.arguments))
        except (ValueError, TypeError, KeyError, ArithmeticError) as error:
            result = f"Error: {error!r}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(reply.content or "")
