"""A model and its tokenizer, loaded in silence from a folder or the Hub."""

from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from metaharness.errors import Refused


@dataclass(frozen=True)
class Checkpoint:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    version: str  # with the commit, for a Hub model

    @property
    def end_tokens(self) -> set[int]:
        listed = self.model.generation_config.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return {token for token in ids if isinstance(token, int)}

    @property
    def context(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)


def load_checkpoint(source: str | Path, name: str) -> Checkpoint:
    """Load on the GPU if there is one. A CPU gets fp32: half precision is slower on most."""
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    gpu = torch.cuda.is_available()
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            source, dtype="auto" if gpu else torch.float32, trust_remote_code=False
        )
        if gpu:
            model.cuda()
    except Exception as error:  # the Hub, safetensors and torch each have errors of their own
        raise Refused(
            f"{name} could not be loaded: {' '.join(str(error).split())[:500]} Check the name, "
            "and that the Hub can be reached or the folder holds a whole model."
        ) from error
    if not tokenizer.chat_template:
        raise Refused(f"{name} has no chat template. Use an instruction-tuned model.")
    cached = isinstance(source, str) and try_to_load_from_cache(source, "config.json")
    version = f"{source}@{Path(cached).parent.name}" if isinstance(cached, str) else name
    return Checkpoint(model, tokenizer, version)
