"""Rules that move a KL coefficient towards a target KL."""

import math
from dataclasses import asdict, dataclass
from typing import Any

SMOOTHING = 0.4
TREND_SMOOTHING = 0.2
LOOKAHEAD = 4.0  # steps
MAX_CHANGE = 1.0  # in the coefficient's logarithm, in one step
CALM_KICK = 0.1
MIN_TRUST = 0.1
TRUST_RECOVERY = 0.002  # a step
TIGHTENING, EASING = 0.5, 0.15  # how much of a rise, and of a fall, a leash follows in a step
LEAST_STRETCH, MOST_STRETCH = 0.6, 1.4


@dataclass(frozen=True)
class VerlRule:
    """The rule of Ziegler et al. (2019), as in verl: at most 20% for each `horizon` responses."""

    horizon: float

    def factor(self, kl: float, target: float, responses: float) -> float:
        return 1 + min(max(kl / target - 1, -0.2), 0.2) * responses / self.horizon


@dataclass
class DampedRule:
    """A PID controller on the coefficient's logarithm.

    The coefficient sets how fast the KL moves, not where it is, and Adam's momentum adds a lag. So a
    rule that only adds up errors, as verl's does, must be very slow or else swings. Here the coefficient
    answers at once to where the KL is heading (`damping`), and only slowly to where it has been (`gain`).
    The coefficient is the only integrator, so bounding it leaves nothing to wind up.
    """

    gain: float
    damping: float
    error: float | None = None  # smoothed; near the target, 0.1 is a KL that is 10% too high
    trend: float = 0.0
    kick: float = 0.0  # the last answer to a change of course
    trust: float = 1.0  # the share of `damping` in force

    def factor(self, kl: float, target: float) -> float:
        ratio = max(kl, 0.0) / target
        # Below the target the root, which training moves at an even pace and which is finite at 0.
        measured = math.log(ratio) if ratio > 1 else 2 * (math.sqrt(ratio) - 1)
        before = measured if self.error is None else self.error
        move = SMOOTHING * (measured - before)
        turn = TREND_SMOOTHING * (move - self.trend)
        self.error, self.trend = before + move, self.trend + turn

        kick = self.trust * self.damping * (move + LOOKAHEAD * turn)
        # Kicks that undo each other mean noise, or a KL that needs no damping as it follows at once.
        undone = min(abs(kick), abs(self.kick)) if kick * self.kick < 0 else 0.0
        trust = self.trust * math.exp(TRUST_RECOVERY - max(undone - CALM_KICK, 0.0) / 2)
        self.kick, self.trust = kick, min(max(trust, MIN_TRUST), 1.0)
        return math.exp(min(max(self.gain * self.error + kick, -MAX_CHANGE), MAX_CHANGE))

    def forget(self) -> None:
        self.error, self.trend, self.kick = None, 0.0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("error", "trend", "kick", "trust")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class LeashRule:
    """The weight of a KL penalty that holds a drift, worked out at once instead of searched for.

    Against advantages of deviation 1, a weight w lets the policy move until a whole response's KL is
    1 / 2w². That gives w for the drift to hold. The estimate is rough, so it is scaled like a spring,
    by the square of how far the drift is from that. Nothing is added up, so nothing winds up or lags.
    """

    drift: float | None = None  # both are smoothed
    length: float = 1.0

    def take_in(self, drift: float, length: float) -> None:
        if self.drift is None:
            self.drift, self.length = drift, length
        self.drift += (TIGHTENING if drift > self.drift else EASING) * (drift - self.drift)
        self.length += EASING * (length - self.length)

    def weight(self, allowed: float) -> float:
        stretch = min(max((self.drift or 0.0) / allowed, LEAST_STRETCH), MOST_STRETCH)
        return stretch**2 / math.sqrt(2 * allowed * max(self.length, 1.0))

    def forget(self) -> None:
        self.drift = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def steer(value: float, target: float, gain: float) -> float:
    """A factor above 1 where `value` exceeds `target`, within exp(±gain). Linear, so that noise averages out."""
    return math.exp(gain * min(max(value / target - 1, -1.0), 1.0))
