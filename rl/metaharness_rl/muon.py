"""Muon on a model's hidden matrices and AdamW on the rest, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
BETAS = 0.9, 0.98
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, for five steps


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's, so that one learning rate serves both."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float = 0.1) -> None:
        outer = {
            module.weight
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding) or name.endswith("lm_head")
        }
        trained = [each for each in model.parameters() if each.requires_grad]
        hidden = {each for each in trained if each.ndim == 2 and each not in outer}
        groups = [
            {"params": [each for each in trained if each in hidden], "muon": True},
            {"params": [each for each in trained if each not in hidden], "weight_decay": 0.0},
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            updates = self._muon(weights) if group["muon"] else {w: self._adam(w) for w in weights}
            for weight, update in updates.items():
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"])
        return loss

    def _muon(self, weights: list[Any]) -> dict[Tensor, Tensor]:
        by_shape: defaultdict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            by_shape[weight.shape][weight] = weight.grad.lerp(momentum, MOMENTUM)  # Nesterov
        updates: dict[Tensor, Tensor] = {}
        for shape, own in by_shape.items():
            scaled = _orthogonal(torch.stack([*own.values()])) * 0.2 * max(shape) ** 0.5
            updates.update(zip(own, scaled, strict=True))
        return updates

    def _adam(self, weight: Any) -> Tensor:
        if not (state := self.state[weight]):
            state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state["step"] += 1
        mean = state["mean"].lerp_(weight.grad, 1 - BETAS[0]) / (1 - BETAS[0] ** state["step"])
        square = state["square"].lerp_(weight.grad.square(), 1 - BETAS[1])
        update: Tensor = mean / ((square / (1 - BETAS[1] ** state["step"])).sqrt() + 1e-8)
        return update


def _orthogonal(matrices: Tensor) -> Tensor:
    """Brings the singular values of each matrix near to one.

    torch.optim.Muon does this in bf16, one matrix at a time. On a CPU without bf16 instructions
    its step takes about fifteen times as long.
    """
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(-2) > matrices.size(-1)
    x = (matrices.mT if tall else matrices).float()
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
