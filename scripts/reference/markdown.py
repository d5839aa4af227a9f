"""Turns docstrings, constructors and parsers into Markdown."""

import argparse
import inspect
import json
import pkgutil
import re
from collections.abc import Iterable, Sequence
from typing import Any

from docstring_parser import google

REQUIRED = inspect.Parameter.empty


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def arguments_table(arguments: Iterable[tuple[str, Any, str]], what: str = "argument") -> str:
    rows = [(f"`{name}`", _default(default), " ".join(text.split())) for name, default, text in arguments]
    return table((what, "default", "meaning"), rows) if rows else ""


def description(subject: Any) -> str:
    """Its docstring without the arguments, with each paragraph and each item of a list on one line."""
    text = re.split(r"\n\n(?:Args|Attributes):\n", inspect.cleandoc(subject.__doc__))[0]
    return re.sub(r"(?<!\n)\n(?!\n|- ) *", " ", text)


def details(module: str) -> str:
    """A module's docstring. Its first paragraph says what the file is for, which is of no use to a user."""
    return description(pkgutil.resolve_name(f"lit_rlhf.{module}")).partition("\n\n")[2]


def class_section(kind: type, shared: type | None = None, level: str = "##") -> str:
    """It leaves out the arguments that `kind` only passes on to `shared`."""
    return joined(f"{level} {kind.__name__}", description(kind), arguments_table(class_arguments(kind, shared)))


def class_arguments(kind: type, shared: type | None = None) -> list[tuple[str, Any, str]]:
    ours = [owner for owner in kind.__mro__ if owner.__module__.startswith("lit_rlhf.")]
    helps = {
        entry.arg_name: entry.description or ""
        for owner in reversed(ours)
        for entry in google.parse(inspect.cleandoc(owner.__doc__ or "")).params
    }
    defaults: dict[str, Any] = {}
    for depth, owner in enumerate(owner for owner in ours if "__init__" in vars(owner)):
        if depth and owner is shared:
            break
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        offered = named[1:] if depth else named  # a subclass gives its base's first argument itself
        defaults |= {each.name: each.default for each in offered if each.name not in defaults}
        if named == parameters:
            break
    return [(name, default, helps[name]) for name, default in defaults.items()]


def parser_table(parser: argparse.ArgumentParser) -> str:
    """Made from its actions, as argparse's own layout differs between versions of Python."""
    arguments = []
    for action in (action for action in parser._actions if action.dest != "help"):
        flags = [flag for flag in action.option_strings if flag.startswith("--")]
        choices = f": {', '.join(action.choices)}" if action.choices else ""
        is_plain = isinstance(action.default, int | float | str) and action.default is not False
        default = REQUIRED if action.required else action.default if is_plain else None
        arguments.append((flags[0] if flags else action.metavar or action.dest, default, f"{action.help}{choices}"))
    return arguments_table(arguments)


def joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _default(value: Any) -> str:
    """As it would be written in a config."""
    if value is REQUIRED:
        return "required"
    if value is None or value == ():
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
