"""Parses flags over configs, and reports a wrong one in a line."""

import argparse
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lit_rlhf.cli import reward_names
from lit_rlhf.cli.classes import check_classes, check_flags
from lit_rlhf.cli.configs import SECTIONS, Config, read_configs
from lit_rlhf.cli.options import class_options
from lit_rlhf.cli.paths import search_for_imports
from lit_rlhf.errors import UsageError, first_line, suggest
from lit_rlhf.history.config import without_secrets
from lit_rlhf.tasks import TASKS

_HINTS = {
    r"^unrecognized arguments: \S+\.ya?ml\b": "Put --config before each config.",
    r"^unrecognized arguments: \+*\w[\w.]*=": "Write --OPTION VALUE. `lit-rlhf from-verl` converts verl's keys.",
    r"required: model\.policy": "Give a --config. `lit-rlhf init .` writes the packaged ones.",
}
_NO_MODULE = re.compile(r"No module named '[\w.]+'")
_WHERE_MODULES_ARE = "Install it, or name the folder that holds it with --import_from."


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if missing := _NO_MODULE.search(message):
            option = _one_line(message).partition(":")[0]
            raise UsageError(f"{option}: {missing[0]}. {_WHERE_MODULES_ARE}") from ex
        hint = next((f". {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, message)), "")
        raise UsageError(_one_line(message) + hint) from ex

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """`--print_config` comes here too."""
        return without_secrets(super().dump(*args, **kwargs))


def split_configs(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """The files named by `--config`, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", type=Path, action="append", default=[])
    try:
        known, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from error
    return known.config, rest


def parse(
    parser: LightningArgumentParser, files: list[Path], flags: list[str], others: Sequence[str] = ()
) -> Namespace:
    """A flag wins over every config, wherever it stands. `others` are offered for a misspelt one too."""
    config, flags = read_configs(files), reward_names.spelt_out_in_flags(flags)
    names = [flag[2:].partition("=")[0] for flag in flags if flag.startswith("--")]
    known = {key for key in parser.get_defaults().keys() if key != "config"}  # noqa: SIM118  (the flat keys)
    for name in (*_keys(config), *names):
        _require_same_task(name.removesuffix("+"), known)
        _require_known(name.removesuffix("+"), known | {*others})
    if scalars := [section for section in SECTIONS if not isinstance(config.get(section, {}), dict)]:
        raise UsageError(f"The section {scalars[0]} must hold options, not {config[scalars[0]]!r:.40}.")
    for option in config.get("data", {}).keys() & reward_names.OPTIONS:
        config["data"][option] = reward_names.spelt_out(config["data"][option])
    search_for_imports(config, flags)
    check_classes(config)
    check_flags(flags, config)
    _drop_replaced(config, flags)
    return parser.parse_args(flags, namespace=parser.parse_object(config, _skip_validation=True))


def instantiate(parser: LightningArgumentParser, config: Namespace) -> Namespace:
    try:
        return parser.instantiate(config)
    except (ValueError, OverflowError) as error:  # jsonargparse wraps a constructor's error in its own
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, UsageError):
            cause = cause.__cause__
        hint = f". {_WHERE_MODULES_ARE}" if _NO_MODULE.search(first_line(cause)) else ""
        raise UsageError(first_line(cause) + hint) from error


def without_replaced_callbacks(callbacks: Any) -> list[Namespace]:
    """A later callback of the same class and `name` takes the earlier one's place."""
    specs = callbacks if isinstance(callbacks, list) else [callbacks] if callbacks else []
    by_identity = {}
    for place, spec in enumerate(specs):
        # Lightning's own callbacks have no name, and two of a class are two callbacks.
        name = spec.get("init_args", {}).get("name", place)
        by_identity[spec["class_path"], name] = spec
    return list(by_identity.values())


def _drop_replaced(config: Config, flags: list[str]) -> None:
    """jsonargparse would leak the arguments of a replaced list, or of another class, into what a flag gives."""
    for flag, following in pairwise([*flags, ""]):
        name, has_value, value = flag.removeprefix("--").partition("=")
        section, _, option = name.partition(".")
        earlier = config.get(section, {}).get(option) if section in SECTIONS else None
        if isinstance(earlier, list) or _names_another_class(value if has_value else following, earlier):
            del config[section][option]


def _names_another_class(flag_value: str, earlier: Any) -> bool:
    kind = earlier.get("class_path") if isinstance(earlier, dict) else None
    has_only_arguments = flag_value.startswith("{") and "class_path" not in flag_value
    return bool(kind) and not has_only_arguments and str(kind).rpartition(".")[2] not in flag_value


def _keys(config: Config) -> Iterator[str]:
    for key, value in config.items():
        yield from (f"{key}.{option}" for option in value) if isinstance(value, dict) else [key]


def _require_same_task(name: str, known: set[str]) -> None:
    if (head := ".".join(name.split(".")[:2])) in known or head.partition(".")[0] not in ("model", "data"):
        return
    section = head.partition(".")[0]
    if tasks := [task for task in TASKS if any(option.name == head for option in class_options(section, task))]:
        raise UsageError(
            f"There is no option {head!r} in this task, only in --task {' or '.join(tasks)}.{suggest(head, known)}"
        )


def _require_known(name: str, known: set[str]) -> None:
    head = ".".join(name.split(".")[:2])
    if head not in known | {*SECTIONS, "help", "print_config"}:
        elsewhere = [option for option in known if option.rpartition(".")[2] == head.rpartition(".")[2]]
        raise UsageError(f"There is no option {head!r}.{suggest(head, elsewhere) or suggest(head, known)}")


def _one_line(message: str) -> str:
    """jsonargparse explains a bad value once for each type that it might have had."""
    message = (
        re.sub(r"<class '([\w.]+)'>", r"\1", message)
        .replace("a typing.Literal", "one of ")
        .replace(" a int", " an int")
    )
    lines = [line.strip(" -") for line in message.splitlines()]
    noise = re.compile(r"Does not validate against|Subtypes:|Errors:|Given value type|Expected a NoneType|$")
    return " ".join(dict.fromkeys(line for line in lines if not noise.match(line))).replace("Parser key ", "")
