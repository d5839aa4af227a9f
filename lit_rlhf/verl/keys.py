"""A launch's keys and their values, over verl's defaults."""

import re
from collections.abc import Iterable
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.verl.defaults import DEFAULTS, RESPELLINGS, in_full
from lit_rlhf.verl.launch import OVERRIDE
from lit_rlhf.verl.shell import unknown_parts
from lit_rlhf.verl.values import parse_value

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", list: "a list"}
_NO_LIMIT = 1e9  # our options are finite
_MAX_INTERPOLATED = 1_000_000  # characters, over all keys


class Keys:
    """`keys[name]` is a key's value, or else verl's default, or else None."""

    def __init__(self, overrides: Iterable[str]) -> None:
        self.spellings: dict[str, list[str]] = {}  # each given key, as the launch wrote it
        self.unresolved: dict[str, str] = {}  # what a key's value would need
        texts = {}
        for override in filter(None, map(OVERRIDE.fullmatch, overrides)):
            name = canonical(override["key"])
            self.spellings[name] = list(dict.fromkeys([*self.spellings.get(name, []), override["key"]]))
            texts[name] = "null" if override["removed"] else override["value"]
        self.given: dict[str, Any] = {}
        self._room = _MAX_INTERPOLATED
        for name, text in texts.items():
            text = re.sub(r"\$\{([\w.]+)\}", lambda other: self._interpolated(other, texts), text)
            if missing := unknown_parts(text) or re.findall(r"\$\{[\w.:]+", text):
                self.unresolved[name] = missing[0]
            else:
                self.given[name] = self._typed(name, text)

    def __getitem__(self, name: str) -> Any:
        default, value = DEFAULTS[name], self.given.get(name)
        return default if value is None and not isinstance(default, type) else value

    @property
    def gpus(self) -> int:
        """Over all nodes. verl has 8 on each unless it is told otherwise."""
        return max((self["trainer.n_gpus_per_node"] or 8) * (self["trainer.nnodes"] or 1), 1)

    def spelling(self, name: str) -> str:
        return " and ".join(self.spellings.get(name, [in_full(name)]))

    def under(self, prefix: str) -> dict[str, Any]:
        """What is given below `prefix`, as one mapping or key by key."""
        whole = self.given.get(prefix)
        names = [name for name in self.given if name.startswith(f"{prefix}.")]
        below = {name.removeprefix(f"{prefix}."): self.given[name] for name in names}
        return {str(name): value for name, value in whole.items()} | below if isinstance(whole, dict) else below

    def _interpolated(self, reference: re.Match[str], texts: dict[str, str]) -> str:
        """Hydra's own `${other.key}`."""
        name = canonical(reference[1])
        default = DEFAULTS.get(name, type)
        text = texts.get(name, reference[0] if isinstance(default, type) else str(default))
        self._room -= len(text)
        if self._room < 0:
            raise UsageError(f"With {reference[0]}, the values grow past {_MAX_INTERPOLATED:,} characters.")
        return text

    def _typed(self, name: str, text: str) -> Any:
        value = parse_value(text) if text else None
        if name not in DEFAULTS or value is None:
            return value
        kind = DEFAULTS[name] if isinstance(DEFAULTS[name], type) else type(DEFAULTS[name])
        if re.fullmatch(r"(?i)\+?\.?inf", text) and re.search("clip|threshold", name):  # how a limit is switched off
            return kind(_NO_LIMIT)
        if kind is str:
            return value if isinstance(value, str) else text
        if isinstance(value, str):  # quoted twice
            value = parse_value(value)
        if kind is list and not isinstance(value, dict):
            return value if isinstance(value, list) else [value]
        if isinstance(value, int | float) and (kind is float or (value == kind(value) and kind is not list)):
            return kind(value)
        raise UsageError(f"{self.spelling(name)} must be {_KINDS[kind]}, not {text[:60]!r}.")


def canonical(key: str) -> str:
    for pattern, replacement in RESPELLINGS.items():
        key = re.sub(pattern, replacement, key)
    return key
