import copy
import math
from typing import Any

from torch.optim import Optimizer

from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.host import gradient_scale, loss_scaler, veto
from lit_rlhf.conditions import Reading, Spike
from lit_rlhf.errors import UsageError, require_choice, require_positive
from lit_rlhf.parallel.gradients import clip_gradients, gradient_norm

# A finished run's columns for the first and the second optimizer.
_LOGGED_NORMS = ("actor/grad_norm", "critic/grad_norm")


class _Spikes(dict[int, Spike]):
    """A history of norms for each optimizer."""

    def __init__(self, blank: Spike) -> None:
        self.blank = blank

    def __missing__(self, number: int) -> Spike:
        return self.setdefault(number, copy.deepcopy(self.blank))

    def state_dict(self) -> dict[int, Any]:
        return {number: spike.state_dict() for number, spike in self.items()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for number, history in state.items():
            self[number].load_state_dict(history)


class GradientGuard(StabilityCallback):
    """Skips an update with a NaN or infinite gradient, and clips or skips a spike. Each optimizer is judged separately.

    Args:
        spike_factor: A norm this many times the recent median is a spike; null for no such test.
        spike_floor: A norm below this is never such a spike. With sparse rewards the median is near 0.
        limit: A norm above this is always a spike.
        on_spike: `clip` or `skip`.
        clip_to: The norm that a spike is clipped to. By default, the threshold that it crossed.
        keep_clipping: After an optimizer's first spike, clip all of its gradients likewise.
    """

    kept = ("clipping", "spikes")
    needs_tensors = True

    def __init__(
        self,
        spike_factor: float | None = 10.0,
        *,
        spike_floor: float = 1.0,
        limit: float | None = None,
        on_spike: str = "clip",
        clip_to: float | None = None,
        keep_clipping: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(when=None, **options)
        require_choice("on_spike", on_spike, ("clip", "skip"))
        if keep_clipping and on_spike == "skip":
            raise UsageError(f"{self.name} cannot both skip spikes and keep_clipping. Choose one.")
        require_positive(spike_factor=spike_factor, limit=limit, clip_to=clip_to)
        self.spike_factor, self.limit = spike_factor, limit or math.inf
        self.on_spike, self.clip_to, self.keep_clipping = on_spike, clip_to, keep_clipping
        self.spikes = _Spikes(Spike("norm", spike_factor or 1.0, floor=spike_floor, lookback=50))
        self.clipping: dict[int, float] = {}  # by optimizer, the norm that it is held to for good

    def decide(self, reading: Reading) -> Decision | None:
        """On a finished run. A live one is judged by the gradients themselves, and logs nothing to here."""
        logged = [(number, name) for number, name in enumerate(_LOGGED_NORMS) if name in reading.values]
        decisions = [self._judge(number, name, reading.values[name], reading.step) for number, name in logged]
        return next((decision for decision in decisions if decision and decision.action), None)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._optimizer, self._scale = optimizer, gradient_scale(trainer, optimizer) or 1.0
        self._norm = gradient_norm(optimizer)
        norm, step = float(self._norm) / self._scale, trainer.global_step + 1
        # A loss scaler overflows on purpose now and then, and skips that step itself.
        if norm == 0 or (not math.isfinite(norm) and loss_scaler(trainer)):
            return
        number = trainer.optimizers.index(optimizer)
        label = f"the gradient norm of optimizer {number}" if len(trainer.optimizers) > 1 else "the gradient norm"
        self.carry_out(trainer, step, self._judge(number, label, norm, step))

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if decision.action == "skip":
            veto(trainer, self._optimizer)
        else:
            clip_gradients(self._optimizer, decision.value * self._scale, self._norm)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(self).pop("_optimizer", None)  # reused in a sweep, it would keep this run's weights in memory

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        for spike in self.spikes.values():
            spike.forget_after(step)

    def _judge(self, number: int, label: str, norm: float, step: int) -> Decision | None:
        if not math.isfinite(norm):
            return Decision("skip", f"{label} is {norm}", "skip this update")
        if number in self.clipping:
            return Decision(None, value=self.clipping[number])
        spike = self.spikes[number]
        spike.remember(Reading(step, 0.0, {spike.metric: norm}))
        threshold = min(self.limit, spike.threshold if self.spike_factor else math.inf)
        if norm <= threshold:
            return None
        cause, held = f"{label} is {norm:.4g}, above {threshold:.4g}", self.clip_to or threshold
        if self.keep_clipping:
            self.clipping[number] = held
            return Decision("adjust", cause, f"clip it to {held:.4g} from now on", held)
        if self.on_spike == "skip":
            return Decision("skip", cause, "skip this update")
        return Decision("adjust", cause, f"clip it to {held:.4g}", held)
