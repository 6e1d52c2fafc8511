"""The log-probabilities of replies, for both kinds of training. No prompt token gets logits."""

from typing import Any

import torch
from accelerate import Accelerator
from torch.nn.functional import embedding

from metaharness_rl.training.packing import pack


def score_replies(
    accelerator: Accelerator,
    model: Any,
    ids: torch.Tensor,
    replies: torch.Tensor,
    temperature: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probability and the entropy at each token that `replies` marks, row after row.

    A row ends with its reply, and is padded on the right. That needs no attention mask, which
    leaves SDPA its fastest kernel.
    """
    own, chosen = accelerator.unwrap_model(model), replies[:, 1:]
    real = chosen.flip(1).cumsum(1).flip(1) > 0
    inputs, places = pack(ids[:, :-1], real, own.config)
    with (
        own.get_output_embeddings().register_forward_pre_hook(
            lambda _, hidden: embedding(places[chosen], hidden[0].flatten(0, 1))
        ),
        accelerator.autocast(),
    ):
        logits = model(**inputs, use_cache=False).logits
    scores = (logits.float() / temperature).log_softmax(-1)
    entropies = -torch.linalg.vecdot(scores.detach().exp(), scores.detach())
    return scores.gather(-1, ids[:, 1:][chosen][:, None])[:, 0], entropies
