"""Reads YAML configs and lays one over another, since jsonargparse leaks a replaced list's arguments into the new one.

A config is UTF-8 or UTF-16, and holds at most 4 MiB, 100,000 values and 64 levels. A key that stands twice in one
mapping is refused, and so is an empty one that needs a value.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.history.bounded_yaml import load_yaml
from lit_rlhf.history.files import read_text

Config = dict[str, Any]
SECTIONS = ("model", "data", "trainer")
MAX_MIB = 4


def read_configs(files: Iterable[Path]) -> Config:
    """Later files win. A list under `key+` adds to the earlier one; under `key` it replaces it."""
    merged: Config = {}
    for file in files:
        _lay_over(merged, _read(file))
    return merged


def _read(file: Path) -> Config:
    try:
        with file.open("rb") as opened:
            text = read_text(opened, f"The config {file}", MAX_MIB, errors="strict")
        config = load_yaml(text, get_loader("yaml"))
    except FileNotFoundError as error:
        raise UsageError(f"The config {file} does not exist. `lit-rlhf init .` writes the packaged ones.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{file}{line} is not valid YAML: {error.problem}") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}, line {line_number} is not UTF-8 text. Save the config as UTF-8.") from error
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the config {file}: {first_line(error)}") from error
    if config is not None and not isinstance(config, dict):
        raise UsageError(f"{file} must hold sections such as model, data and trainer.")
    if "config" in (config or {}):
        raise UsageError(f"{file} has a key `config`, but one config cannot include another. Repeat --config.")
    # A section whose keys are all commented out reads as null, and must not erase the earlier one.
    return {key: value for key, value in (config or {}).items() if value is not None or key not in SECTIONS}


def _lay_over(base: Config, top: Config) -> None:
    for key, value in top.items():
        name, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        if name.endswith("+"):
            base[name[:-1]] = _as_list(base.get(name[:-1])) + _as_list(value)
        elif isinstance(value, dict):
            earlier = base.get(name)
            if not isinstance(earlier, dict) or _changes_class(earlier, value):
                base[name] = {"class_path": earlier} if isinstance(earlier, str) and "init_args" in value else {}
            _lay_over(base[name], value)
        else:
            base[name] = value


def _changes_class(earlier: Config, later: Config) -> bool:
    return "class_path" in later and later["class_path"] != earlier.get("class_path")


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
