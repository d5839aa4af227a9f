"""What a callback may need of its host and trainer, and the error if that is lacking."""

from typing import Any

from torch.optim import Optimizer

from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.errors import UsageError

# These keep weights, gradients or moments where the module and its optimizers do not show them.
_OPAQUE_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy")


def objective_of(host: Any, owner: str) -> Objective:
    if not isinstance(getattr(host, "objective", None), Objective):
        raise UsageError(
            f"{owner} changes the loss, so {type(host).__name__} must hold "
            "self.objective = lit_rlhf.Objective(...) and compute its policy loss with it."
        )
    return host.objective


def require_open_strategy(trainer: Any, owner: str) -> None:
    for kind in type(trainer.strategy).__mro__:
        if kind.__name__ in _OPAQUE_STRATEGIES:
            raise UsageError(
                f"{owner} cannot work under {kind.__name__}. "
                "Use one device, DDP, or FSDP2 through ModelParallelStrategy."
            )


def veto(trainer: Any, optimizer: Optimizer) -> None:
    """Make this optimizer step do nothing, not even decay the weights or move them by momentum."""
    scaled = gradient_scale(trainer, optimizer) is not None
    for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None):
        if scaled:  # the scaler refuses a step without gradients, but skips one that overflowed
            parameter.grad.fill_(float("inf"))
        else:
            parameter.grad = None


def loss_scaler(trainer: Any) -> Any:
    """The scaler of 16-mixed, which skips a step whose gradient is not finite; `None` unless one is at work."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def gradient_scale(trainer: Any, optimizer: Optimizer) -> float | None:
    """Under 16-mixed, a fused optimizer gets its gradients still multiplied by the loss scale."""
    scaler = loss_scaler(trainer)
    unscales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
    return scaler.get_scale() if scaler is not None and unscales_itself else None
