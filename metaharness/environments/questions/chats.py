"""A cell that holds a conversation, in OpenAI's or ShareGPT's form."""

from dataclasses import dataclass
from typing import Any

from metaharness.environments.tables.sheet import as_text, decoded

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


@dataclass(frozen=True)
class Chat:
    system: str
    turns: tuple[tuple[str, str], ...]  # role, text
    only_text: bool  # it has no image, sound or tool call

    @property
    def answer(self) -> str:
        """The last turn, if that is the assistant's."""
        return self.turns[-1][1] if self.turns and self.turns[-1][0] == "assistant" else ""

    def text(self, whole: bool) -> str:
        """A lone message is itself, and several are a transcript."""
        turns = self.turns[:-1] if self.answer and not whole else self.turns
        if len(turns) == 1:
            return turns[0][1]
        return "\n\n".join(f"{role.title()}: {text}" for role, text in turns)


def chat_in(cell: Any) -> Chat | None:
    messages = decoded(cell)
    if isinstance(messages, dict):
        messages = messages.get("messages")
    if not (isinstance(messages, list) and messages and any(map(_is_message, messages))):
        return None
    system, turns, only_text = list[str](), list[tuple[str, str]](), True
    for message in (each if isinstance(each, dict) else {} for each in messages):
        role = as_text(message.get("role") or message.get("from")).lower()
        role, content = ROLES.get(role, role), message.get("content", message.get("value"))
        blocks = content if isinstance(content, list) else [content]
        texts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
        only_text &= None not in texts and not message.get("tool_calls")
        if role == "system" and not (turns or message.get("name")):
            system.append("\n".join(map(as_text, texts)))
        else:  # OpenAI's evals write an example as a system message that has a name
            role = as_text(message.get("name")) or role if role == "system" else role
            turns.append((role.removeprefix("example_"), "\n".join(map(as_text, texts))))
    return Chat("\n\n".join(system), tuple(turns), only_text)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and (
        {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys()
    )
