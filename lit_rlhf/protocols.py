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
