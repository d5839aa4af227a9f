"""Samplers that differ from the trainer. Each is in bfloat16, and reports the log-probs that it drew from."""

from collections.abc import Callable

import torch
from torch import Tensor

from lit_rlhf.engines import TorchEngine
from lit_rlhf.host import ModelSource, Weights

Skew = Callable[[Tensor, float], Tensor]  # of a tensor, and a strength


def _fixed_noise(shape: torch.Size) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _quantised(matrix: Tensor, levels: float) -> Tensor:
    step = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-8) / (levels // 2)
    return (matrix / step).round() * step


def _pruned(matrix: Tensor, share: float) -> Tensor:
    return matrix * (matrix.abs() >= matrix.abs().float().quantile(share, dim=-1, keepdim=True))


def _perturbed(matrix: Tensor, share: float) -> Tensor:
    """By the same amounts each time, as if it had started from another checkpoint."""
    return matrix + share * matrix.std() * _fixed_noise(matrix.shape).to(matrix.dtype)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits / temperature


def _biased(logits: Tensor, nats: float) -> Tensor:
    """The same for a token wherever it stands."""
    return logits + nats * _fixed_noise(logits.shape[-1:])


OF_WEIGHTS: dict[str, Skew] = {"quantised": _quantised, "pruned": _pruned, "perturbed": _perturbed}
OF_LOGITS: dict[str, Skew] = {"tempered": _tempered, "biased": _biased}


class SkewedEngine(TorchEngine):
    """It is sound for the first `onset` times that it takes weights."""

    def __init__(self, skew: str, strength: float, onset: int = 0) -> None:
        super().__init__(dtype="bfloat16")
        self.skew, self.strength, self.loads_to_onset = skew, strength, onset + 1

    def start(self, source: ModelSource, device: torch.device, longest: int) -> None:
        super().start(source, device, longest)
        if self.skew in OF_LOGITS:
            self.model.get_output_embeddings().register_forward_hook(self._skew_logits)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.loads_to_onset -= 1
        if self.skew in OF_WEIGHTS and self.loads_to_onset <= 0:
            for matrix in (each for each in self.model.parameters() if each.dim() == 2):
                matrix.data = OF_WEIGHTS[self.skew](matrix.data, self.strength)

    def _skew_logits(self, head: torch.nn.Module, inputs: object, logits: Tensor) -> Tensor:
        return logits if self.loads_to_onset > 0 else OF_LOGITS[self.skew](logits, self.strength)
