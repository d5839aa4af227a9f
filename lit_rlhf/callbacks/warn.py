from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.conditions import Reading


class Warn(StabilityCallback):
    """Records an event when a condition fires, and changes nothing."""

    needs_when = True

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        return Decision("warn", cause) if cause else None
