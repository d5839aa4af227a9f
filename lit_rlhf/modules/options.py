"""A constructor's arguments, as a checkpoint keeps them."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError

_NO_OPTIONS = ("self", "__class__", "policy", "tokenizer")


def plain_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """From its `locals()`. A checkpoint is loaded without running code, so a function goes by its import path."""
    return {name: _plain(name, value) for name, value in given.items() if name not in _NO_OPTIONS}


def _plain(name: str, value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, PreTrainedModel):
        raise UsageError(f"{name} must be a name or a folder. Only the policy may be a model that is loaded.")
    if callable(value):
        return f"{value.__module__}.{getattr(value, '__qualname__', type(value).__name__)}"
    if isinstance(value, str):  # an enum's member
        return str.__str__(value)
    if isinstance(value, int | float):
        return float(value) if isinstance(value, float) else int(value)
    return _plain(name, value.tolist()) if hasattr(value, "tolist") else tuple(_plain(name, each) for each in value)
