"""A run's config, as it may be shown to others."""

import re
from itertools import takewhile
from typing import Any

import yaml

from lit_rlhf.history.bounded_yaml import load_yaml
from lit_rlhf.history.secrets import masked, may_be_secret, redacted

CONFIG_FILE = "config.yaml"

_COMMENT = re.compile(r"^#.*", re.MULTILINE)
_NAME = re.compile(r"(?<![\w-])([\w-]++):")


def without_secrets(text: str) -> str:
    """A config, less the values of options such as `api_key`, logins in URLs, and the environment's keys."""
    if not (config := parse_config(text)):
        return _safe_lines(text)
    if (shown := redacted(config)) == config:
        return _COMMENT.sub(lambda comment: _safe_lines(comment[0]), text)
    header = _safe_lines("".join(takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True))))
    return f"{header}# Keys and passwords are left out.\n{yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)}"


def _safe_lines(text: str) -> str:
    """Where there is no structure to go by, a line that names a secret goes whole."""
    lines = masked(text).splitlines(keepends=True)
    return "".join(line for line in lines if not any(map(may_be_secret, _NAME.findall(line))))


def parse_config(text: str) -> dict[str, Any]:
    """Empty if the text is no config."""
    try:
        config = load_yaml(text)
    except yaml.YAMLError:
        return {}
    return config if isinstance(config, dict) else {}


def flatten(value: Any, name: str = "") -> dict[str, Any]:
    """Each option under the name of its flag, such as `model.actor_lr`. Classes in a list go by their name."""
    if isinstance(value, list) and value and all(isinstance(entry, dict) and "class_path" in entry for entry in value):
        classes = [str(entry["class_path"]).rpartition(".")[2] for entry in value]
        labels = [f"{kind}{classes[:at].count(kind) or ''}" for at, kind in enumerate(classes)]
        arguments = {label: entry.get("init_args") or {} for label, entry in zip(labels, value, strict=True)}
        return {name: ", ".join(classes)} | flatten(arguments, name)
    if not isinstance(value, dict):
        return {name: value}
    options: dict[str, Any] = {}
    for key, inner in value.items():
        options |= flatten(inner, name if key in ("init_args", "class_path") else f"{name}.{key}".lstrip("."))
    return options
