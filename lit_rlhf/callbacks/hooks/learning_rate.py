"""A cut in the learning rate, or a raise, that no scheduler can overwrite."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

_CUTS = "_lit_rlhf_cuts"


def cut_learning_rate(trainer: Any, factor: Callable[[], float], policy_only: bool) -> None:
    """Multiply the rate by `factor()` for just as long as each step lasts. The policy's optimizer is the first.

    A scheduler, a checkpoint or the host's own code sees only the uncut rate, so the cut multiplies
    whatever they set, once.
    """
    for optimizer in trainer.optimizers[:1] if policy_only else trainer.optimizers:
        if not hasattr(optimizer, _CUTS):
            setattr(optimizer, _CUTS, _Cuts(optimizer, trainer.lightning_module.automatic_optimization))
        getattr(optimizer, _CUTS).factors.append(factor)


def describe_cut(scale: float) -> str | None:
    return f"the learning rate at {scale:.3g} of its schedule" if scale != 1 else None


class _Cuts:
    """All callbacks' cuts on one optimizer, so that the uncut rate comes back exactly."""

    def __init__(self, optimizer: Optimizer, closure_trains: bool) -> None:
        self.closure_trains = closure_trains  # whether Lightning runs training_step inside the optimizer's step
        self.factors: list[Callable[[], float]] = []
        self._rates: dict[int, tuple[Any, Any]] = {}  # by parameter group: uncut and cut
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._undo)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._cut(optimizer)  # some optimizers read the rate before they call the closure
        if (closure := kwargs.get("closure")) is None:
            return args, kwargs

        def closure_then_cut() -> Any:
            if self.closure_trains:  # a rate that it worked out from the cut one would be cut again
                self._undo(optimizer)
            loss = closure()
            self._cut(optimizer)
            return loss

        return args, kwargs | {"closure": closure_then_cut}

    def _cut(self, optimizer: Optimizer) -> None:
        scale = math.prod(factor() for factor in self.factors)
        for number, group in enumerate(optimizer.param_groups):
            if scale != 1 and group["lr"] is not self._rates.get(number, (None, None))[1]:
                self._rates[number] = (group["lr"], group["lr"] * scale)
                group["lr"] = self._rates[number][1]

    def _undo(self, optimizer: Optimizer, *_: Any) -> None:
        for number, (uncut, _) in self._rates.items():
            optimizer.param_groups[number]["lr"] = uncut
        self._rates = {}
