"""Losses on pairs of a chosen and a rejected response. Each takes and gives one number for each pair."""

from torch import Tensor
from torch.nn.functional import logsigmoid

DPO_LOSSES = ("sigmoid", "robust", "ipo")


def bradley_terry(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0, centring: float = 0.0) -> Tensor:
    """Of a reward model's scores. The centring term holds them around 0, as any shift leaves the rest unchanged."""
    return -logsigmoid(chosen - rejected - margin) + centring * (chosen + rejected).square()


def dpo(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """Of the log-ratios to the reference. With smoothing it is conservative DPO, which doubts each label."""
    logits = beta * (chosen - rejected)
    return -(1 - label_smoothing) * logsigmoid(logits) - label_smoothing * logsigmoid(-logits)


def robust_dpo(chosen: Tensor, rejected: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """An unbiased estimate of the loss on clean labels, if that share of them is flipped."""
    as_labelled, flipped = dpo(chosen, rejected, beta), dpo(rejected, chosen, beta)
    return ((1 - label_smoothing) * as_labelled - label_smoothing * flipped) / (1 - 2 * label_smoothing)


def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Of the log-ratios for each token."""
    return (chosen - rejected - 1 / (2 * beta)).square()
