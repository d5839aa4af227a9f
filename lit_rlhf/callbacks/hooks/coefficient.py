"""A float attribute of the host, which several callbacks may move."""

import math
from collections.abc import Iterable
from itertools import combinations
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lit_rlhf.conditions.base import Window
from lit_rlhf.errors import UsageError, suggest


class Coefficient:
    """Keeps no copy of the value, but carries it over a resume."""

    def __init__(self, attribute: str) -> None:
        self.attribute = attribute
        self.configured: float | None = None  # the host's own value, before any callback moved it
        self._saved: dict[str, Any] = {}
        self._host: Any = None

    def bind(self, host: Any, owner: str, required: bool) -> None:
        if getattr(host, self.attribute, None) is not None:
            self._host = host
            self.configured = self.value
        elif required and hasattr(host, self.attribute):
            raise UsageError(
                f"{owner} needs a KL penalty, but {self.attribute} is None, as it is where use_reference is false."
            )
        elif required:
            numbers = [name for name, value in vars(host).items() if type(value) is float]
            raise UsageError(
                f"{owner} moves {type(host).__name__}.{self.attribute}, which does not exist."
                f"{suggest(self.attribute, numbers)} Name the float that the loss reads with attribute=."
            )

    @property
    def is_bound(self) -> bool:
        return self._host is not None

    @property
    def value(self) -> float:
        value = getattr(self._host, self.attribute)
        return float(value.detach() if isinstance(value, Tensor) else value)

    @value.setter
    def value(self, value: float) -> None:
        current = getattr(self._host, self.attribute)
        if isinstance(current, Tensor):
            current.detach().fill_(value)
        else:
            setattr(self._host, self.attribute, value)

    def scaled(self, factor: float = 1.0, floor: float = 0.0, ceiling: float = math.inf) -> float:
        """max(value × factor, floor), but never pushed past the ceiling."""
        return min(max(self.value * factor, floor), max(ceiling, self.value))

    def resume(self) -> None:
        """Take up the saved value, unless the user has configured another since."""
        if self.is_bound and self._saved and self._saved["configured"] == self.configured:
            self.value = self._saved["value"]
        self._saved = {}

    def forget(self) -> None:
        self._saved = {}

    def state_dict(self) -> dict[str, Any]:
        return {"configured": self.configured, "value": self.value} if self.is_bound else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


@runtime_checkable
class Controller(Protocol):
    """A callback that has a coefficient to itself, for the window of the run that it `owns`."""

    name: str
    warn_only: bool
    coefficient: Coefficient
    owns: Window


def require_one_controller(callbacks: Iterable[Any]) -> None:
    controllers = [callback for callback in callbacks if isinstance(callback, Controller) and not callback.warn_only]
    for first, second in combinations(controllers, 2):
        if first.coefficient.attribute == second.coefficient.attribute and first.owns.overlaps(second.owns):
            raise UsageError(
                f"{first.name} ({first.owns} of the run) and {second.name} ({second.owns}) both control "
                f"{first.coefficient.attribute}. Remove one, or set end on one and start on the other to hand over."
            )
