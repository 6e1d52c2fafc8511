"""BPE in a LangGraph graph, whose prompt holds only the last few turns and BPE's view.

python examples/bpe/langgraph_loop.py gpt-6.2-sol "Find out what we are short of, and keep it."
"""

import sys
from typing import TypedDict

from langgraph.graph import END, START, StateGraph
from openai import OpenAI

from metaharness.bpe import BPE

STOCK = {  # a tool of your own
    "name": "stock",
    "description": "Count what is in the store.",
    "parameters": {"type": "object", "properties": {}},
}
TURNS_SHOWN = 4

model, task = sys.argv[1:]
client, bpe = OpenAI(), BPE()
tools = [{"type": "function", "function": STOCK}, *bpe.tools("openai")]


class State(TypedDict):
    reply: dict
    turns: list[list[dict]]  # each is a reply and its results


def think(state: State) -> dict:
    messages = [
        {"role": "system", "content": bpe.instructions},
        {"role": "user", "content": f"{task}\n\n{bpe.view()}"},
        *(message for turn in state["turns"] for message in turn),
    ]
    response = client.chat.completions.create(model=model, messages=messages, tools=tools)
    return {"reply": response.choices[0].message.to_dict()}


def act(state: State) -> dict:
    turn = [state["reply"]]
    for call in state["reply"]["tool_calls"]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        result = "bolts: 400, nuts: 3" if name == "stock" else bpe.call(name, arguments)
        turn.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return {"turns": [*state["turns"], turn][-TURNS_SHOWN:]}


graph = StateGraph(State).add_node(think).add_node(act)
graph.add_edge(START, "think").add_edge("act", "think")
graph.add_conditional_edges("think", lambda s: "act" if s["reply"].get("tool_calls") else END)

print(graph.compile().invoke({"turns": []}, {"recursion_limit": 100})["reply"]["content"])
