"""Reads a support ticket on standard input, and prints the team that should get it."""

import sys
from pathlib import Path

from openai import OpenAI

prompt = Path(__file__).with_name("prompt.txt").read_text(encoding="utf-8")
response = OpenAI().responses.create(
    model="gpt-6.1-terra", instructions=prompt, input=sys.stdin.read()
)
print(response.output_text)
