"""Rules that move a KL coefficient towards a target KL."""

import math
from dataclasses import asdict, dataclass
from typing import Any

SMOOTHING = 0.4
TREND_SMOOTHING = 0.2
LOOKAHEAD = 4.0  # steps
MAX_CHANGE = 1.0  # in the coefficient's logarithm, in one step
NEAR = -0.5  # the error from which it brakes: a KL of 56% of the target
PAST = 0.2  # the error by which it has taken back all needless easing: a KL 22% too high
FAIR_EASING = 5.0  # in the logarithm: enough to mend a coefficient 150 times too high
TAKE_BACK = 5.0  # times as hard as the damping
ESCAPING, URGENCY = 0.01, 1.5  # a KL past the target that still grows by this share a step gets this times the gain
CALM_KICK = 0.1
MIN_TRUST = 0.1
TRUST_RECOVERY, CALM_ERROR = 0.002, 0.1  # a step, and the error below which it is less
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

    A KL that is far below the target, and not about to come near, has to climb: so there the coefficient
    is never raised, and is eased unless the KL climbs fast enough. More easing than a wrong coefficient
    would explain means that the learning rate set the pace. That is taken back as the KL arrives, and
    steeply, which so slow a KL can bear.
    """

    gain: float
    damping: float
    error: float | None = None  # smoothed; near the target, 0.1 is a KL that is 10% too high
    trend: float = 0.0
    kick: float = 0.0  # the last answer to a change of course
    trust: float = 1.0  # the share of `damping` in force
    eased: float = 0.0  # the logarithm of what it has eased far below the target, and not taken back

    def factor(self, kl: float, target: float) -> float:
        ratio = max(kl, 0.0) / target
        # Below the target the root, which training moves at an even pace and which is finite at 0.
        measured = math.log(ratio) if ratio > 1 else 2 * (math.sqrt(ratio) - 1)
        before = measured if self.error is None else self.error
        was_heading = before + LOOKAHEAD * self.trend
        move = SMOOTHING * (measured - before)
        self.error, self.trend = before + move, self.trend + TREND_SMOOTHING * (move - self.trend)
        heading = self.error + LOOKAHEAD * self.trend

        change = self._kick(max(heading, NEAR) - max(was_heading, NEAR), self.error)
        may_stay_eased = FAIR_EASING + TAKE_BACK * self.damping * (PAST - min(max(self.error, NEAR), PAST))
        if heading < NEAR:
            easing = max(-self.gain * self.error - self.damping * max(self.trend, 0.0), 0.0)
            self.eased = min(self.eased + easing, may_stay_eased)
            change -= easing
        else:
            taken_back = min(max(self.eased - may_stay_eased, 0.0), MAX_CHANGE)
            self.eased -= taken_back
            is_escaping = self.error > PAST and self.trend > ESCAPING
            change += self.gain * self.error * (URGENCY if is_escaping else 1.0) + taken_back
        return math.exp(min(max(change, -MAX_CHANGE), MAX_CHANGE))

    def _kick(self, turn: float, error: float) -> float:
        kick = self.trust * self.damping * turn
        # Kicks that undo each other mean noise, or a KL that needs no damping as it follows at once.
        undone = min(abs(kick), abs(self.kick)) if kick * self.kick < 0 else 0.0
        # On target more damping is of no use, and would grow until such a KL swings again.
        recovery = TRUST_RECOVERY * min(abs(error) / CALM_ERROR, 1.0)
        trust = self.trust * math.exp(recovery - max(undone - CALM_KICK, 0.0) / 2)
        self.kick, self.trust = kick, min(max(trust, MIN_TRUST), 1.0)
        return kick

    def forget(self) -> None:
        """Drop the KL's course. `eased` stays, as a rollback leaves the coefficient where it is."""
        self.error, self.trend, self.kick = None, 0.0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("error", "trend", "kick", "trust", "eased")}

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
