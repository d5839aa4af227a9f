"""What a trainer has yet to allocate, so that an engine on the same device can leave it room."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_rlhf.parallel.fsdp import local


@dataclass(frozen=True)
class TrainerMemory:
    """Bytes on one rank's device."""

    state_bytes: int = 0  # that it will keep from one iteration to the next
    gradient_bytes: int = 0

    @classmethod
    def of(cls, module: LightningModule, device: torch.device) -> Self:
        def size(weights: Iterable[Tensor]) -> int:
            shards = (local(weight.detach()) for weight in weights)
            return sum(shard.nbytes for shard in shards if shard.device.type == device.type)

        if optimizers := module.trainer.optimizers:
            # Their moments exist already, and one network's gradients are freed before the next one's are made.
            networks = ([weight for group in each.param_groups for weight in group["params"]] for each in optimizers)
            return cls(0, max(map(size, networks)))
        # A fit may follow this validation on the same engine, and add a critic, a reference and two sets of moments.
        trained = size(weight for weight in module.parameters() if weight.requires_grad)
        return cls(2 * size(module.parameters()) + 4 * trained, trained)
