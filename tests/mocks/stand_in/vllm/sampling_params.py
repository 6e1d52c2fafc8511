from dataclasses import dataclass
from enum import Enum

from vllm.exceptions import VLLMValidationError


class StructuredOutputsParams:
    """TRL imports it."""


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    DELTA = 1


@dataclass(kw_only=True)
class SamplingParams:
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    logprobs: int | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self):
        if not 0 <= self.temperature <= 2:
            raise VLLMValidationError(f"temperature must be in [0, 2], got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise VLLMValidationError(f"top_p must be in (0, 1], got {self.top_p}.")
        if self.max_tokens < 1:
            raise VLLMValidationError(f"max_tokens must be at least 1, got {self.max_tokens}.")
        assert isinstance(self.stop_token_ids, list | None)
        assert self.seed not in (None, -1) and -(2**63) <= self.seed < 2**63, "no usable seed"
        unmodelled = self.presence_penalty, self.frequency_penalty, self.min_p, self.logprobs
        assert not any(unmodelled) and self.repetition_penalty == 1
