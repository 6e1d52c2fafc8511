"""Token ids in, token ids out, on any causal language model. It knows nothing of loading or chat.

Each prompt is prefilled alone, because padded prompts are slower on a CPU, and from the longest
prefix that an earlier prompt left. It then joins the running batch, which decodes a token a step.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

# For each layer, keys and values of shape (rows, heads, tokens, head size).
Layers = list[tuple[torch.Tensor, torch.Tensor]]

PREFIX_BYTES = 2**30
# transformers is renaming this argument and output.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


@dataclass(eq=False)
class Generation:
    """One reply in the making."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0
    stopped: Callable[[list[int]], bool] = lambda tokens: False
    tokens: list[int] = field(default_factory=list)  # with the end token, if one was sampled
    finish: Literal["stop", "length"] | None = None

    def __post_init__(self) -> None:
        self.random = torch.Generator().manual_seed(self.seed % 2**63)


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


class Decoder:
    """A batch that generations join and leave. Make a new one whenever the weights change."""

    def __init__(
        self, model: PreTrainedModel, end_tokens: Collection[int], prefix_bytes: int = PREFIX_BYTES
    ) -> None:
        self._model, self._end_tokens = model, end_tokens
        self._prefixes = Prefixes(prefix_bytes)
        # A recurrent layer's state can be neither padded nor cut, so such a model runs one by one.
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        self._attention_only = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._rows: list[Generation] = []
        self._cache: Any = None  # the rows' tokens so far but the last, padded on the left
        self._joining: list[tuple[Generation, Layers]] = []

    @property
    def running(self) -> list[Generation]:
        """The unfinished generations. Set one's `finish` to take it out."""
        rows = self._rows + [generation for generation, _ in self._joining]
        return [generation for generation in rows if generation.finish is None]

    def has_room(self) -> bool:
        most = 16 if self._model.device.type == "cpu" else 64
        return len(self.running) < (most if self._attention_only else 1)

    @torch.inference_mode()
    def add(self, generation: Generation) -> None:
        """Read the prompt, and sample the first token."""
        prompt = torch.tensor(generation.prompt)
        if not self._attention_only:
            logits, self._cache = self._forward(prompt[None], None)
            self._rows = [generation]
        else:
            known, layers = self._prefixes.longest(prompt)
            logits, cache = self._forward(prompt[None, known:], _cache(layers))
            self._prefixes.add(prompt, _layers(cache))
            self._joining.append((generation, _layers(cache)))
        self._extend(generation, logits[0])

    @torch.inference_mode()
    def step(self) -> None:
        """Sample one more token for each running generation."""
        if self._joining or self._rows != self.running:
            self._regroup()
        if not self._rows:
            return
        lengths = torch.tensor([_cached(row) for row in self._rows])[:, None]
        logits, self._cache = self._forward(
            torch.tensor([row.tokens[-1:] for row in self._rows]),
            self._cache,
            position_ids=lengths,
            attention_mask=torch.arange(int(lengths.max()), -1, -1) <= lengths,
        )
        for row, scores in zip(self._rows, logits, strict=True):
            self._extend(row, scores)

    def _regroup(self) -> None:
        members = [(row, layers) for row, layers in self._joining if row.finish is None]
        for index, row in enumerate(self._rows):
            if row.finish is None:
                own = (slice(index, index + 1), slice(None), slice(-_cached(row), None))
                members.append((row, [(k[own], v[own]) for k, v in _layers(self._cache)]))
        self._rows, self._joining = [row for row, _ in members], []
        self._cache = _cache(
            [
                (_stacked([keys for keys, _ in layer]), _stacked([values for _, values in layer]))
                for layer in zip(*(layers for _, layers in members), strict=True)
            ]
        )

    def _forward(
        self, ids: torch.Tensor, cache: Any, **inputs: torch.Tensor
    ) -> tuple[torch.Tensor, Any]:
        output = self._model(
            **{name: t.to(self._model.device) for name, t in {"input_ids": ids, **inputs}.items()},
            **{CACHE: cache},
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1], output[CACHE]

    def _extend(self, generation: Generation, logits: torch.Tensor) -> None:
        tokens = generation.tokens
        tokens.append(sample(logits, generation))
        if tokens[-1] in self._end_tokens or generation.stopped(tokens):
            generation.finish = "stop"
        elif len(tokens) >= generation.max_tokens:
            generation.finish = "length"


def generate(
    model: PreTrainedModel, end_tokens: Collection[int], generations: Sequence[Generation]
) -> None:
    """Run the generations to their ends."""
    decoder, waiting = Decoder(model, end_tokens), deque(generations)
    while waiting or decoder.running:
        while waiting and decoder.has_room():
            decoder.add(waiting.popleft())
        decoder.step()


def sample(logits: torch.Tensor, generation: Generation) -> int:
    """Draw one token with one number from the generation's own stream, whatever the device."""
    if generation.temperature == 0:
        return int(logits.argmax())
    logits = logits.float()
    chances = ((logits - logits.max()) / generation.temperature).softmax(-1)
    if generation.top_p < 1:
        ranked, order = chances.sort(descending=True)
        chances[order[1:][ranked.cumsum(-1)[:-1] >= generation.top_p]] = 0
    totals = chances.cumsum(-1)
    share = 1 - float(torch.rand((), generator=generation.random))  # never 0
    return int(torch.searchsorted(totals, totals[-1] * share))


def _cached(generation: Generation) -> int:
    return len(generation.prompt) + len(generation.tokens) - 1


def _shared(first: torch.Tensor, second: torch.Tensor) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())


def _stacked(rows: list[torch.Tensor]) -> torch.Tensor:
    width = max(row.shape[2] for row in rows)
    return torch.cat([pad(row, (0, 0, width - row.shape[2], 0)) for row in rows])


def _layers(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _cache(layers: Layers) -> DynamicCache:
    cache = DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache
