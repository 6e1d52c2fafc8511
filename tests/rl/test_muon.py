from copy import deepcopy

import torch
from torch import nn

from metaharness_rl.muon import BETAS, Muon


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 16))


def train(model, optimizers, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        for optimizer in optimizers:
            optimizer.step()


def test_it_moves_the_weights_as_torchs_muon_and_adamw_do():
    start, ours, theirs = network(), network(), network()
    train(ours, [Muon(ours, 0.01)], range(3))
    hidden = [layer.weight for layer in theirs[1:]]
    rest = [theirs[0].weight, *(layer.bias for layer in theirs[1:])]
    muon = torch.optim.Muon(hidden, 0.01, adjust_lr_fn="match_rms_adamw")
    train(theirs, [muon, torch.optim.AdamW(rest, 0.01, BETAS, weight_decay=0)], range(3))
    for old, our, their in zip(*(m.parameters() for m in (start, ours, theirs)), strict=True):
        assert (our - their).norm() < 0.03 * (their - old).norm()  # torch's rounds to bf16


def test_it_resumes_from_its_state():
    whole = network()
    train(whole, [optimizer := Muon(whole, 0.01)], range(2))
    resumed = deepcopy(whole)
    (again := Muon(resumed, 1.0)).load_state_dict(deepcopy(optimizer.state_dict()))
    train(whole, [optimizer], [2])
    train(resumed, [again], [2])
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))
