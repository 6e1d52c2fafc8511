import os

import torch
from vllm.v1.engine.llm_engine import LLMEngine


class LLM:
    def __init__(
        self,
        model,
        *,
        trust_remote_code=False,
        tensor_parallel_size=1,
        seed=0,
        gpu_memory_utilization=0.92,
        # vLLM hands the rest on to EngineArgs.
        distributed_executor_backend=None,
        enable_prefix_caching=None,
        enable_sleep_mode=False,
        logprobs_mode="raw_logprobs",
        max_model_len=None,
        max_num_batched_tokens=None,
        max_num_seqs=None,
        model_impl="auto",
    ):
        assert isinstance(model, str) and tensor_parallel_size == 1 and not trust_remote_code
        if distributed_executor_backend == "external_launcher":
            assert {"RANK", "LOCAL_RANK"} <= os.environ.keys()
            assert torch.distributed.is_initialized(), "vLLM would open MASTER_PORT"
            torch.distributed.all_reduce(torch.zeros(1))  # the engines agree on their memory
        else:
            assert os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0", "vLLM would fork"
        if int(os.environ.get("VLLM_USE_FLASHINFER_SAMPLER", "1")):
            raise RuntimeError("Could not find nvcc, to compile FlashInfer's sampler.")
        if gpu_memory_utilization > 0.95:
            raise ValueError("Free memory on device is less than desired GPU memory utilization.")
        if (max_num_batched_tokens or 8192) < (max_num_seqs or 256):
            raise ValueError("max_num_batched_tokens must be at least max_num_seqs.")
        self._sleeps = enable_sleep_mode
        self.llm_engine = LLMEngine._load(model, max_model_len, max_num_seqs or 256, logprobs_mode)
        self.model_config = self.llm_engine.model_config

    def reset_prefix_cache(self):
        return self.llm_engine.reset_prefix_cache()

    def sleep(self, level=1):
        assert self._sleeps, "sleep mode is off"
        self.llm_engine.sleep(level)

    def wake_up(self, tags=None):
        self.llm_engine.wake_up(tags)
