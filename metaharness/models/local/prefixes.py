"""The prefix cache of the transformers sampler."""

from collections import deque

import torch

# For each layer, keys and values of shape (rows, heads, tokens, head size).
Layers = list[tuple[torch.Tensor, torch.Tensor]]


class Prefixes:
    """The keys and values of recent prompts, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: deque[tuple[torch.Tensor, Layers, int]] = deque()

    def longest(self, prompt: torch.Tensor) -> tuple[int, Layers]:
        """The longest known prefix, short of the last token, whose logits are still needed."""
        shared = [_shared(ids, prompt[:-1]) for ids, _, _ in self._entries]
        if not (length := max(shared, default=0)):
            return 0, []
        _, layers, _ = self._entries[shared.index(length)]
        return length, [(keys[:, :, :length], values[:, :, :length]) for keys, values in layers]

    def add(self, prompt: torch.Tensor, layers: Layers) -> None:
        kept = (entry for entry in self._entries if _shared(entry[0], prompt) < len(entry[0]))
        size = sum(keys.nbytes + values.nbytes for keys, values in layers)
        self._entries = deque([*kept, (prompt, layers, size)], maxlen=256)
        while sum(size for _, _, size in self._entries) > self._budget:
            self._entries.popleft()


def _shared(first: torch.Tensor, second: torch.Tensor) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())
