"""Checks the classes that a config names. jsonargparse would list every type that a wrong one might have had."""

import inspect
import pkgutil
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import yaml
from jsonargparse import ArgumentParser, get_loader
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy

import lit_rlhf.callbacks  # noqa: F401  (a short name resolves only once its class is imported)
from lit_rlhf.conditions import Condition
from lit_rlhf.engines import Engine
from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.history.bounded_yaml import load_yaml
from lit_rlhf.rewards import Reward

_BASES: dict[str, type] = {
    "callbacks": Callback,
    "rewards": Reward,
    "val_rewards": Reward,
    "models": Reward,
    "strategy": Strategy,
    "engine": Engine,
    "logger": Logger,
    "when": Condition,
    "lower_target_when": Condition,
}
_ONLY_CLASSES = ("callbacks", "engine", "logger")  # the others also take words, such as `fsdp`, `gsm8k` or a condition
_PLAIN_TYPES = (int, float, str, bool, "int", "float", "str", "bool")  # as annotations, postponed or not


def check_classes(section: Any) -> None:
    """Look at each class given by its short name, at any depth. One given by its path is jsonargparse's."""
    for key, value in section.items() if isinstance(section, dict) else ():
        for entry in value if isinstance(value, list) else [value]:
            if key in _BASES and isinstance(entry, dict):
                _check(entry, _BASES[key], key)
            elif _is_class_name(entry, key):
                _check({"class_path": entry}, _BASES[key], key, is_whole=False)
            check_classes(entry)


def check_flags(flags: list[str], config: dict[str, Any]) -> None:
    """Look at `--data.engine NAME`, and at `--data.engine.ARGUMENT` for the class that was named last."""
    named = {key: value for part in config.values() if isinstance(part, dict) for key, value in part.items()}
    for flag, following in pairwise([*flags, ""]):
        found = re.fullmatch(r"--(?:data|trainer)\.(\w+)\+?(?:\.(?:init_args\.)?(\w+)[^=]*)?(?:=(.*))?", flag, re.S)
        if not found or found[1] not in _BASES or found[2] in ("help", "class_path", "init_args", "dict_kwargs"):
            continue
        option, argument, value = found.groups()
        if argument is None:
            with suppress(yaml.YAMLError):
                named[option] = load_yaml(following if value is None else value, get_loader("yaml"))
        chosen = named.get(option)
        entries = chosen if isinstance(chosen, list) else [chosen]
        for entry in entries[-1:] if argument else entries:
            name = entry.get("class_path") if isinstance(entry, dict) else entry
            if _is_class_name(name, option):
                given = {argument: None} if argument else {}
                _check({"class_path": name, "init_args": given}, _BASES[option], option, is_whole=False)


def require_values(options: Mapping[str, Any], kind: type, prefix: str) -> None:
    """In parsed options, at any depth. jsonargparse lets null, which a bare `key:` is too, pass for every type."""
    parameters = _parameters(kind)
    for name, value in options.items():
        parameter = parameters.get(name)
        if value is None and parameter and parameter.annotation in _PLAIN_TYPES and parameter.default is not None:
            raise UsageError(f"{prefix}{name} is empty or null. Give it a value, or leave it out.")
        for spec in value if isinstance(value, list) else [value]:
            if isinstance(spec, dict) and name in _BASES and str(spec.get("class_path")).startswith("lit_rlhf."):
                owner = pkgutil.resolve_name(spec["class_path"])
                require_values(spec.get("init_args") or {}, owner, f"{owner.__name__}'s ")


def _is_class_name(value: Any, option: str) -> bool:
    is_word = option in _BASES and option != "models" and isinstance(value, str) and value.isidentifier()
    return is_word and (option in _ONLY_CLASSES or value[0].isupper())


def _check(spec: dict[str, Any], base: type, option: str, is_whole: bool = True) -> None:
    name, given = spec.get("class_path"), spec.get("init_args") or {}
    if not isinstance(name, str) or "." in name or not isinstance(given, dict):
        return
    classes = {kind.__name__: kind for kind in _descendants(base)}
    if name not in classes:
        begun = [other for other in classes if other.lower().startswith(name.lower())]  # as `wandb`, or `vllm`
        hint = f" Did you mean {min(begun, key=len)!r}?" if begun else suggest(name, classes)
        raise UsageError(f"{option} has no class {name!r}.{hint}")
    if base is Logger and given:  # jsonargparse also finds the arguments that a logger hands to its client
        _require_arguments(name, given, ArgumentParser().add_class_arguments(classes[name], fail_untyped=False))
    if not classes[name].__module__.startswith("lit_rlhf."):
        return
    if stray := spec.keys() - {"class_path", "init_args"}:
        raise UsageError(f"{name}'s argument {min(map(str, stray))!r} belongs under init_args.")
    _require_arguments(name, given, _parameters(classes[name]))
    own = inspect.signature(classes[name]).parameters.values()
    missing = [p.name for p in own if _is_named(p) and p.default is p.empty and p.name not in given]
    if missing and is_whole:
        raise UsageError(f"{name} needs the argument {missing[0]!r} under init_args.")


def _require_arguments(name: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [str(argument) for argument in given if argument not in known]:
        raise UsageError(f"{name} has no argument {unknown[0]!r}.{suggest(unknown[0], known)}")


def _descendants(base: type[object]) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """A constructor's. Those behind `**options` are a base class's."""
    found: dict[str, inspect.Parameter] = {}
    for owner in (owner for owner in kind.__mro__ if "__init__" in vars(owner)):
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        found = {parameter.name: parameter for parameter in filter(_is_named, parameters)} | found
        if all(map(_is_named, parameters)):
            break
    return found


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
