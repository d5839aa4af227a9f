"""What a module or a callback may offer without inheriting from any class of ours."""

from collections.abc import Collection
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class ListsLateMetrics(Protocol):
    """A module whose first step logs all its metrics but these. A callback can then refuse a misspelt one at once."""

    @property
    def late_metrics(self) -> Collection[str]: ...


@runtime_checkable
class HasConstantWeights(Protocol):
    """A module with weights that never change, and that checkpoints and snapshots may therefore leave out."""

    @property
    def constant_weights(self) -> Collection[str]: ...


@runtime_checkable
class HearsOfAborts(Protocol):
    """A callback that is told before another rank's failure ends this process. It must make no collective."""

    def on_abort(self, trainer: Any, module: Any, exception: BaseException, /) -> None: ...


@runtime_checkable
class CorrectsSampler(Protocol):
    """A module that can learn from a sampler which is further off than it allows at first. Gaps are in kl/engine."""

    def tighten_correction(self, usual_gap: float, tolerated_gap: float) -> None: ...


@runtime_checkable
class SamplesAhead(Protocol):
    """A DataModule whose limit on staleness may be changed between iterations, on all ranks alike."""

    max_staleness: int
