"""What all conditions share: a window of the run, a patience, a cool-down and a history."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from lit_rlhf.conditions.metric_names import HELD
from lit_rlhf.errors import UsageError, require_between, require_positive
from lit_rlhf.events import Baseline

MEMORY = 200  # readings that a condition remembers
BEFORE_TRAINING = -1.0  # as a progress

Row = dict[str, float]


@dataclass(frozen=True)
class Reading:
    """The metrics that are new since the last reading."""

    step: int
    progress: float  # the share of the run done before this step; negative before training
    values: Mapping[str, float]


def reading_of(step: int, metrics: Mapping[str, float], length: int | None) -> Reading:
    """A logged row, of a run of `length` steps. Empty while updates were held, as the scores then mean nothing."""
    progress = BEFORE_TRAINING if step <= 0 else (step - 1) / length if length else 0.0
    return Reading(step, progress, {} if metrics.get(HELD) else metrics)


@dataclass(frozen=True)
class Window:
    """A stretch of the run, in shares of its length: from `start` up to, but not including, `end`."""

    start: float = 0.0
    end: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end <= 1:
            raise UsageError(f"start and end are shares of the run, with 0 ≤ start < end ≤ 1; not {self}.")

    def __contains__(self, progress: float) -> bool:
        return self.start <= progress and (progress < self.end or self.end == 1)

    def __str__(self) -> str:
        return f"{self.start:g} to {self.end:g}"

    @property
    def is_whole_run(self) -> bool:
        return (self.start, self.end) == (0, 1)

    def overlaps(self, other: "Window") -> bool:
        return self.start < other.end and other.start < self.end


class Condition(ABC):
    """Judges each new value of a metric. A subclass implements `breach`.

    Each logged value is judged once, so for val/score a `patience` of 2 means two validations.

    Args:
        metric: The logged name to watch.
        start: The fraction of the run from which it may fire. It keeps its history before that too.
        end: The fraction of the run at which it stops firing.
        patience: Values in a row that must breach it.
        cooldown: Steps after firing in which it stays silent.
        optional: Whether the metric may be absent from the run. Otherwise that is an error.
        after_step: It stays silent up to and in this step.
    """

    # Whether it means that the weights have gone bad, and not merely that they have stopped improving.
    means_harm = True
    # Whether it compares the run with its own past, which other prompts or another reward make unfair.
    has_baseline = False
    # Whether it shows harm that the score does not show yet.
    is_early_sign = False

    def __init__(
        self,
        metric: str,
        *,
        start: float = 0.0,
        end: float = 1.0,
        patience: int = 1,
        cooldown: int = 0,
        optional: bool = False,
        after_step: int | None = None,
    ) -> None:
        require_positive(patience=patience)
        require_between(0, cooldown=cooldown, after_step=after_step)
        self.metric, self.window = metric, Window(start, end)
        self.patience, self.cooldown, self.optional = patience, cooldown, optional
        self.history: deque[Row] = deque(maxlen=MEMORY)
        self.breaches = 0  # in a row, up to the last reading
        self.silent_until = -1 if after_step is None else after_step
        self.is_finite = True  # whether the metric's last value was

    @property
    def companions(self) -> tuple[str, ...]:
        """Other metrics that it reads, where they are logged."""
        return ()

    @property
    def is_wary(self) -> bool:
        """Whether the metric is well on its way to a breach, so that these weights are no good to go back to."""
        return False

    def blind_spot(self, logged: Collection[str]) -> str | None:
        """What it cannot see in a run that logs its metric, but only these others."""
        return None

    @abstractmethod
    def breach(self) -> str | None:
        """What is wrong with the last row of `history`, if anything."""

    def remember(self, reading: Reading) -> bool:
        """Add the reading to `history`. False if it holds nothing to judge."""
        value = reading.values.get(self.metric)
        if value is None:
            return False
        self.history.append({"step": reading.step, "value": value})
        return True

    def update(self, reading: Reading) -> str | None:
        """Take a reading. Returns the reason if the condition fires."""
        if self.metric in reading.values:
            self.is_finite = math.isfinite(reading.values[self.metric])
        if not self.remember(reading):
            return None
        reason = self.breach() if reading.progress in self.window else None
        self.breaches = self.breaches + 1 if reason else 0
        if self.breaches < self.patience or reading.step <= self.silent_until:
            return None
        if self.cooldown:
            self.silent_until = reading.step + self.cooldown
        return reason if self.patience == 1 else f"{reason}, {self.breaches} times in a row"

    def forget_after(self, step: int) -> None:
        """The weights went back to `step`, so later readings no longer describe them."""
        while self.history and self.history[-1]["step"] > step:
            self.history.pop()
        self.breaches, self.is_finite = 0, True

    def restart(self, baseline: Baseline) -> None:
        """What the metrics measure has changed, so later readings are not to be compared with earlier ones."""
        if self.has_baseline and is_affected(self.metric, baseline):
            self.history.clear()
            self.breaches = 0

    def carried(self, key: str, default: float) -> float:
        """What the row before the last had under `key`. Kept in the rows, it goes back with a rollback."""
        return self.history[-2].get(key, default) if len(self.history) > 1 else default

    def values(self, count: int = MEMORY, key: str = "value") -> list[float]:
        """The last `count` values, oldest first."""
        return [row[key] for row in islice(reversed(self.history), count) if key in row][::-1]

    def state_dict(self) -> dict[str, Any]:
        flags = {name: getattr(self, name) for name in ("breaches", "silent_until", "is_finite")}
        return {"history": list(self.history), "flags": flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = deque(state["history"], maxlen=MEMORY)
        vars(self).update(state["flags"])


def is_affected(metric: str, baseline: Baseline) -> bool:
    return baseline in ("all", "validation" if metric.startswith("val") else "training")


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def noise(values: Sequence[float], ignore: int = 0) -> float:
    """One value's standard deviation, from the steps between neighbours, which a slow trend hardly affects.

    The `ignore` largest steps are left out.
    """
    steps = [later - earlier for earlier, later in pairwise(values)]
    squares = sorted((step * step for step in steps), reverse=True)[ignore:]  # ** would raise on an overflow
    return math.sqrt(mean(squares) / 2) if squares else 0.0
