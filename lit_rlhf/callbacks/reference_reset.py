from typing import Any

from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.conditions import Reading, When
from lit_rlhf.errors import UsageError, require_positive


class ReferenceReset(StabilityCallback):
    """Makes the current policy the reference, so that the KL penalty stops pulling towards the start.

    The module must have a method `reset_reference()`.

    Args:
        every: Steps between resets.
        when: Conditions that also trigger a reset.
    """

    kept = ("reset_at",)

    def __init__(self, every: int | None = None, when: When = None, **options: Any) -> None:
        super().__init__(when, **options)
        require_positive(every=every)
        if every is None and not self.conditions:
            raise UsageError(f"{self.name} needs `every` or `when`.")
        self.every, self.reset_at = every, 0

    def attach(self, trainer: Any, module: Any) -> None:
        if not hasattr(module, "reset_reference"):
            raise UsageError(f"{self.name} needs {type(module).__name__} to have a method reset_reference().")
        if not getattr(module, "use_reference", True):
            raise UsageError(f"{self.name} needs a reference, but use_reference is false.")
        if getattr(module, "lora", None) is not None:
            raise UsageError(f"{self.name} cannot work with lora_rank, where the reference is the frozen base model.")

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        if self.every and reading.step >= self.reset_at + self.every:
            cause = cause or f"{self.every} steps have passed"
        if cause is None:
            return None
        self.reset_at = reading.step
        return Decision("adjust", cause, "make the policy the new reference")

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        module.reset_reference()

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        if self.reset_at > step:
            cause = f"the reference dates from after step {step}, which the run went back to"
            self.carry_out(trainer, trainer.global_step, Decision("adjust", cause, "make the policy the new reference"))
            self.reset_at = trainer.global_step
