"""The options that runs set differently, each as narrowly as it can be named."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lit_rlhf.history.config import parse_config
from lit_rlhf.history.run import Run
from lit_rlhf.report.words import shortened

SHORT_LIST = 3  # entries, which are shown whole
_IGNORED = ("trainer.default_root_dir",)

Values = dict[int, Any]  # by run, for those that an option applies to


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    configs = {at: config for at, run in enumerate(runs) if (config := parse_config(run.config))}
    return {
        name: [shortened(shown.get(at, "–" if at in configs else "no config"), 300) for at in range(len(runs))]
        for name, shown in _differing("", configs)
        if name not in _IGNORED
    }


def _differing(name: str, values: Values) -> Iterator[tuple[str, dict[int, str]]]:
    known = list(values.values())
    if all(value == known[0] for value in known):
        return
    if all(isinstance(value, list) for value in known) and not all(map(_is_numbers, known)):
        yield from _in_lists(name, values)
    elif all(isinstance(value, dict) and "class_path" not in value for value in known):
        for key in dict.fromkeys(key for value in known for key in value):
            yield from _differing(f"{name}.{key}".lstrip("."), {at: value.get(key) for at, value in values.items()})
    else:
        if len(set((shown := {at: _shown(value) for at, value in values.items()}).values())) > 1:
            yield name, shown
        # Arguments compare only among runs that have the same class.
        for kind in dict.fromkeys(shown.values()):
            alike = {at: each for at, each in values.items() if shown[at] == kind and _is_class(each)}
            yield from _differing(name, {at: each.get("init_args") or {} for at, each in alike.items()})


def _in_lists(name: str, values: Values) -> Iterator[tuple[str, dict[int, str]]]:
    """The entries that only some have, and then what differs within those that several have."""
    entries = {at: dict(_labelled(value)) for at, value in values.items()}
    labels = {at: list(own) for at, own in entries.items()}
    if len(set(map(tuple, labels.values()))) > 1:
        common = set.intersection(*map(set, labels.values()))
        # Lists that differ only in their order are shown whole too.
        left_out = common if max(map(len, labels.values())) > max(SHORT_LIST, len(common)) else set()
        rest = [f"… {len(left_out)} in common"] if left_out else []
        yield (
            name,
            {at: ", ".join([*(e for e in own if e not in left_out), *rest]) or "–" for at, own in labels.items()},
        )
    for label in dict.fromkeys(label for own in labels.values() for label in own):
        yield from _differing(f"{name}.{label}", {at: own[label] for at, own in entries.items() if label in own})


def _labelled(entries: list[Any]) -> Iterator[tuple[str, Any]]:
    """A class that comes several times goes by its name or its metric, and then by its place among those."""
    kinds, seen = Counter(map(_shown, entries)), Counter[str]()
    for entry in entries:
        label = _shown(entry)
        if kinds[label] > 1 and _is_class(entry) and isinstance(arguments := entry.get("init_args"), dict):
            label += f"({which})" if (which := arguments.get("name") or arguments.get("metric")) else ""
        seen[label] += 1
        yield label + (f" #{seen[label]}" if seen[label] > 1 else ""), entry


def _is_numbers(entries: list[Any]) -> bool:
    """Whose places mean something."""
    return all(isinstance(entry, int | float) for entry in entries)


def _is_class(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _shown(value: Any) -> str:
    if _is_class(value):
        return str(value["class_path"]).rpartition(".")[2]
    text = ", ".join(map(_shown, value)) if isinstance(value, list) else "" if value is None else str(value)
    return text or "–"
