"""Samples from its own copy of a model, whose weights are rounded to bf16 as on a GPU."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from uuid import uuid4

import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper
from vllm.exceptions import VLLMValidationError
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

_BLOCK = 4  # tokens; prompts that share their first block share cached keys and values


@dataclass
class _Request:
    prompt: list
    salt: str | None
    params: SamplingParams
    random: torch.Generator
    prefilled: bool = False
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)


class LLMEngine:
    @classmethod
    def _load(cls, folder, max_model_len, max_num_seqs, logprobs_mode):
        self = cls()
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()
        self._model.requires_grad_(False)
        context = self._model.config.max_position_embeddings
        if (max_model_len or 0) > context:
            raise ValueError("User-specified max_model_len is greater than the derived one.")
        context = context if max_model_len in (None, -1) else max_model_len
        self.model_config = SimpleNamespace(max_model_len=context, logprobs_mode=logprobs_mode)
        runner = SimpleNamespace(model=SimpleNamespace(load_weights=self._load_weights))
        self.model_executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.engine_core = SimpleNamespace(shutdown=lambda: self._asleep.add("shut down"))
        self._max_num_seqs, self._requests = max_num_seqs, {}
        self._asleep, self._discarded = set(), set()
        self._version, self._prefixes = 0, {}
        return self

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str) and request_id not in self._requests
        assert prompt["type"] == "token", "raw prompts are deprecated"
        ids = prompt["prompt_token_ids"]
        if not 0 < len(ids) < self.model_config.max_model_len:
            raise VLLMValidationError("The prompt is empty, or longer than the maximum length.")
        random = torch.Generator().manual_seed(params.seed)
        self._requests[request_id] = _Request(ids, prompt["cache_salt"], params, random)
        return f"{request_id}-{uuid4().hex[:8]}"  # no output carries this, the internal id

    def abort_request(self, request_ids):
        assert isinstance(request_ids, list)
        for request_id in request_ids:
            self._requests.pop(request_id, None)

    def has_unfinished_requests(self):
        return bool(self._requests)

    def step(self):
        assert not self._asleep, f"the engine is not awake: {self._asleep}"
        assert not self._discarded, f"sleep discarded these weights: {self._discarded}"
        outputs = []
        for request_id, request in list(self._requests.items())[: self._max_num_seqs]:
            if request.prefilled:
                outputs.append(self._decode(request_id, request))
            else:  # a step need not give a token
                key = request.salt, *request.prompt[:_BLOCK]
                cached = self._prefixes.setdefault(key, self._version)
                assert cached == self._version, "a stale prefix cache answered"
                request.prefilled = True
        return outputs

    def reset_prefix_cache(self):
        if not self._requests:
            self._prefixes.clear()
        return not self._requests

    def sleep(self, level=1):
        assert not self._requests, "these requests would never end"
        self._prefixes.clear()
        self._asleep |= {"weights", "kv_cache"}
        if level == 2:
            self._discarded = set(dict(self._model.named_parameters()))

    def wake_up(self, tags=None):
        assert set(tags or ()) <= self._asleep, f"not asleep: {tags}"
        self._asleep -= set(tags or ("weights", "kv_cache"))

    def is_sleeping(self):
        return bool(self._asleep)

    def _load_weights(self, weights):
        assert "weights" not in self._asleep, "the weights' memory is not mapped"
        for name, tensor in weights:
            own = self._model.get_parameter(name)
            assert own.shape == tensor.shape
            own.copy_(tensor.detach().bfloat16())
            self._discarded.discard(name)
        self._version += 1

    def _decode(self, request_id, request):
        params, ids = request.params, request.prompt + request.tokens
        raw = self._model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits[:, -1]
        logits = raw / (params.temperature or 1)
        logits = TopKLogitsWarper(params.top_k)(None, logits) if params.top_k else logits
        logits = TopPLogitsWarper(params.top_p)(None, logits) if params.top_p < 1 else logits
        drawn = torch.multinomial(logits.softmax(-1), 1, generator=request.random)
        token = int(drawn if params.temperature else logits.argmax())
        reported = {"raw_logprobs": raw, "processed_logprobs": logits}
        logprob = reported[self.model_config.logprobs_mode].log_softmax(-1)[0, token]
        request.tokens.append(token)
        request.logprobs.append({token: Logprob(float(logprob))})
        reason, full = None, len(ids) + 1 >= self.model_config.max_model_len
        own_end = not params.ignore_eos and token == self._model.config.eos_token_id
        if own_end or token in (params.stop_token_ids or ()):
            reason = "stop"
        elif len(request.tokens) >= params.max_tokens or full:
            reason = "length"
        if reason:
            del self._requests[request_id]
        start = -1 if params.output_kind == RequestOutputKind.DELTA else 0
        logprobs = None if params.logprobs is None else request.logprobs[start:]
        new = CompletionOutput(request.tokens[start:], logprobs, reason)
        return RequestOutput(request_id=request_id, outputs=[new], finished=bool(reason))
