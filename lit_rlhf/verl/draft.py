"""The config as it grows: each option with the keys that it came from, and each other key with its status."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import yaml

from lit_rlhf.errors import require_choice
from lit_rlhf.history.secrets import redacted
from lit_rlhf.verl.keys import Keys

_ORDER = ("seed_everything", "ckpt_path", "checkpoint_every", "keep_checkpoints", "model", "data", "trainer")
_COMMENT_COLUMN = 40


class KeyStatus(Enum):
    UNSUPPORTED = "unsupported"
    UNRESOLVED = "unresolved"
    CHANGED = "changed"
    NOT_NEEDED = "not needed"


@dataclass
class _Option:
    value: Any
    comment: str


class Draft:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.carried: set[str] = set()
        self._statuses: dict[str, tuple[KeyStatus, str]] = {}
        self._tree: dict[str, Any] = {}

    def put(self, option: str, value: Any, *sources: str, remark: str = "") -> None:
        """Set an option, at a dotted path, from these keys. A list of classes is `rewards[].CLASS.argument`."""
        given = [name for name in sources if name in self.keys.given]
        self.carried.update(given)
        *parents, leaf = option.split(".")
        branch = self._tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        origin = ", ".join(map(self.keys.spelling, given)) or ("verl's default" if sources else "")
        if (shown := redacted(value)) != value:
            self.report(
                KeyStatus.CHANGED, "a key in its value stays out of the config, which is saved with the run", *given
            )
        branch[leaf] = _Option(shown, "; ".join(filter(None, (origin, remark))))

    def copy(self, option: str, key: str, always: bool = True) -> None:
        """Take a value as it is. Without `always`, verl's default is ours too, and need not be written."""
        if self.keys[key] is not None and (always or key in self.keys.given):
            self.put(option, self.keys[key], key)

    def choose(self, key: str, choices: Mapping[str, Any], others: tuple[str, ...] = (), instead: str = "") -> Any:
        """Our word for the key's value. For `others`, which only verl has, that of `instead`."""
        value = self.keys[key].lower()
        require_choice(self.keys.spelling(key), value, [*choices, *others])
        if value in others:
            self.report(KeyStatus.UNSUPPORTED, f"there is no {value} here, so the config has {choices[instead]}", key)
        return choices[instead if value in others else value]

    def report(self, status: KeyStatus, reason: str, *names: str) -> None:
        """Give those of these keys that the launch has a status. `NOT_NEEDED` holds only if no option takes them."""
        self._statuses |= {name: (status, reason) for name in names if name in self.keys.spellings}

    def status(self, name: str) -> tuple[KeyStatus, str] | None:
        status = self._statuses.get(name)
        return None if status and status[0] is KeyStatus.NOT_NEEDED and name in self.carried else status

    def render(self) -> str:
        sections = {name: self._tree[name] for name in _ORDER if name in self._tree}
        return "\n".join(_lines(sections, "")).lstrip("\n") + "\n"


def _lines(branch: dict[str, Any], indent: str) -> Iterator[str]:
    for name, entry in branch.items():
        # A capital begins a class's name, and `[]` ends a list's.
        is_class, is_item = name[0].isupper(), indent.endswith("- ")
        head = f"{indent}class_path: {name}" if is_class else f"{indent}{name.removesuffix('[]')}:"
        if isinstance(entry, _Option):
            line = head if is_class else f"{head} {_flow(entry.value)}"
            yield f"{line:<{_COMMENT_COLUMN}}  # {entry.comment}" if entry.comment else line
            continue
        if not indent:
            yield ""
        yield head
        inner = indent[:-2] + "  " if is_item else indent
        if is_class:
            yield f"{inner}init_args:"
        yield from _lines(entry, inner + ("  - " if name.endswith("[]") else "  "))


def _flow(value: Any) -> str:
    """On one line, whatever it holds."""
    style = '"' if not str(value).isprintable() or "\\" in repr(value) else None
    dumped = yaml.safe_dump([value], default_flow_style=True, default_style=style, width=2**30, allow_unicode=True)
    return dumped.strip()[1:-1]
