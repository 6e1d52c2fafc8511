"""A strict stand-in for vLLM, written from the source of the version below.

Each public name lies where vLLM has it, and takes a subset of vLLM's arguments: any other is
refused. What vLLM would let pass and get wrong in silence is an AssertionError here.
"""

from vllm.entrypoints.llm import LLM
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

__all__ = ["LLM", "RequestOutput", "SamplingParams"]
__version__ = "0.27.1"
