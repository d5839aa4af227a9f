"""How a user's mistake is reported."""

import difflib
import math
import traceback
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path


class UsageError(ValueError):
    """Something the user can mend. The command prints its message and no traceback."""


class EngineError(UsageError):
    """The engine failed between iterations, so the run can be saved as it stands."""


class UsageWarning(UserWarning):
    """A setting that runs, but not as the user may expect."""


def warn(message: str) -> None:
    warnings.warn(message, UsageWarning, stacklevel=2)


def warn_idle(circumstance: str, **options: object) -> None:
    """Of each option that is set, say that it does nothing."""
    for option, value in options.items():
        if value is not None:
            warn(f"{option} has no effect {circumstance}.")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name. Empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), cutoff=0.5)
    nearest.sort(key=lambda other: sorted(other) != sorted(name))  # swapped letters first
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    if lines:
        return lines[0]
    if isinstance(error, AssertionError) and (frames := traceback.extract_tb(error.__traceback__)):
        # A bare assert, of which vLLM has many, names its cause only in its source.
        return f"`{frames[-1].line}` failed in {Path(frames[-1].filename).name}"
    return type(error).__name__


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option} is {value!r}, not one of {', '.join(choices)}.{suggest(value, choices)}")


def require_positive(**options: float | None) -> None:
    for option, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{option} must be above 0, not {value}.")


def require_between(low: float, high: float = math.inf, /, **options: float | None) -> None:
    for option, value in options.items():
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            bounds = f"{low:g} or more" if high == math.inf else f"between {low:g} and {high:g}"
            raise UsageError(f"{option} must be {bounds}, not {value}.")
