"""A loopback connection takes NCCL's place. As there, only bytes cross: no name, type or shape."""

from dataclasses import dataclass

import torch
from vllm.distributed.weight_transfer.nccl_common import trainer_init


@dataclass
class NCCLTrainerSendWeightsArgs:
    group: object
    packed: bool = False


class NCCLWeightTransferEngine:
    @staticmethod
    def trainer_send_weights(iterator, trainer_args):
        for _, tensor in iterator:
            raw = tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()
            trainer_args.group.group.store.send_bytes(raw)

    trainer_init = staticmethod(trainer_init)
