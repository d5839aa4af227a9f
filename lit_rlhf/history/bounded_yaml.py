"""Loads YAML that may be damaged or endless."""

from collections.abc import Callable
from typing import Any, NoReturn

import yaml

MAX_LEVELS, MAX_VALUES = 64, 100_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"it nests more than {MAX_LEVELS} levels deep"
_TOO_MANY = f"it holds more than {MAX_VALUES:,} values"


def load_yaml(text: str, load: Callable[[str], Any] = lambda text: yaml.load(text, _LOADER)) -> Any:
    """Whatever is wrong with the text, the error is a `YAMLError`."""
    try:
        _limit_as_written(text)
        _check_expanded(yaml.compose(text, _LOADER))
        return load(text)
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # PyYAML lets these through
        raise yaml.YAMLError(f"a value does not fit its type: {error}") from error


def _limit_as_written(text: str) -> None:
    """Before any node is built, which is done by recursion in C."""
    level = values = 0
    for event in yaml.parse(text, _LOADER):
        level += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if level > MAX_LEVELS or values > MAX_VALUES:
            _refuse(_TOO_DEEP if level > MAX_LEVELS else _TOO_MANY, event)


def _check_expanded(root: yaml.Node | None) -> None:
    """With aliases followed, and a dotted key as the levels that it stands for."""
    waiting, values = [(root, 0)] if root else [], 0
    while waiting:
        node, level = waiting.pop()
        if level > MAX_LEVELS or values > MAX_VALUES:
            _refuse(_TOO_DEEP if level > MAX_LEVELS else _TOO_MANY, node)
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, level + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _require_distinct([key for key, _ in node.value])
            waiting += [(value, level + 1 + key.value.count(".")) for key, value in node.value]
        values += len(node.value) if isinstance(node, yaml.CollectionNode) else 0


def _require_distinct(keys: list[yaml.Node]) -> None:
    """PyYAML would keep the last, so a second `trainer:` would silently undo the first."""
    first: dict[str, yaml.Node] = {}
    for key in keys:
        if not isinstance(key, yaml.ScalarNode):
            _refuse("a key must be a name", key)
        if key.value != "<<" and (earlier := first.setdefault(key.value, key)) is not key:
            _refuse(f"it repeats the key {key.value!r} of line {earlier.start_mark.line + 1}. Join the two", key)


def _refuse(problem: str, place: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
