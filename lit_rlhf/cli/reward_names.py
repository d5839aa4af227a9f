"""Lets configs and flags name a reward as `lit-rlhf score` does: `gsm8k`, or `my.py:score`."""

import json
import re
from typing import Any

import yaml
from jsonargparse import get_loader

from lit_rlhf.errors import UsageError
from lit_rlhf.history.bounded_yaml import load_yaml
from lit_rlhf.rewards import class_name_for, unknown_reward

OPTIONS = ("rewards", "val_rewards")
_FLAG = re.compile(rf"--data\.(?:{'|'.join(OPTIONS)})(\+?)(?:=(.*))?", re.DOTALL)


def spelt_out(entries: Any) -> list[Any]:
    """One reward or a list of them, as a list that jsonargparse takes."""
    return [_spec(entry) for entry in (entries if isinstance(entries, list) else [entries]) if entry is not None]


def spelt_out_in_flags(flags: list[str]) -> list[str]:
    result, words = [], iter(flags)
    for word in words:
        flag = _FLAG.fullmatch(word)
        text = flag and (next(words, None) if flag[2] is None else flag[2])
        if flag is None or text is None:
            result.append(word)
            continue
        try:
            entries = spelt_out(load_yaml(text, get_loader("yaml")))
        except yaml.YAMLError as error:
            raise UsageError(f"Cannot read {text!r:.60} as a reward, or as a list such as [gsm8k, length].") from error
        appends_one = flag[1] and len(entries) == 1
        result.append(f"{word.partition('=')[0]}={json.dumps(entries[0] if appends_one else entries)}")
    return result


def _spec(entry: Any) -> Any:
    spec = {"class_path": entry} if isinstance(entry, str) else entry
    if not isinstance(spec, dict):
        return entry
    name, arguments = spec.get("class_path"), spec.get("init_args") or {}
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return entry
    if ":" in name or name.endswith(".py"):
        return spec | {"class_path": "FunctionReward", "init_args": {"function": name} | arguments}
    if "." in name:  # an import path, of a class or a function
        return entry
    if (class_name := class_name_for(name)).islower():
        raise unknown_reward(name)
    if class_name == "BySourceReward" and arguments:
        spec = spec | {"init_args": _with_inner_specs(arguments)}
    return spec | {"class_path": class_name}


def _with_inner_specs(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(arguments)
    if isinstance(sources := arguments.get("sources"), dict):
        arguments["sources"] = {source: _spec(reward) for source, reward in sources.items()}
    if default := arguments.get("default"):
        arguments["default"] = _spec(default)
    return arguments
