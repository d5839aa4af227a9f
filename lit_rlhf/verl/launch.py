"""Finds verl's KEY=VALUE arguments in a command or a launch script."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.history.files import read_text
from lit_rlhf.verl.shell import Command, Evaluator, unknown_parts, without_unset

MAX_SCRIPT_MIB = 1
OVERRIDE = re.compile(r"(?:\+{0,2}|(?P<removed>~))(?P<key>[A-Za-z_][\w.@/-]*)(?(removed)(?:=|$)|=)(?P<value>.*)", re.S)
_ENTRY = re.compile(r"([\w./-]*[./])?\w*(main_(?!eval|generation)\w+|_main)(\.py)?")
_STOCK_CONFIG = re.compile(r"ppo_(megatron_)?trainer(\.yaml)?")


@dataclass
class Launch:
    overrides: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what had to be assumed or left out


def read_launch(arguments: list[str]) -> Launch:
    """`arguments` are a script and its own arguments, or a command, or only a command's keys."""
    if arguments[0] in ("bash", "sh") and len(arguments) > 1:
        arguments = arguments[1:]
    first, *rest = arguments
    is_file = os.path.isfile(first)  # noqa: PTH113  (a pasted command may be too long for Path)
    if not is_file and _is_override(first) and not (re.search(r"\s[+~]*[\w.]+=", first) and not rest):
        return _from_arguments(arguments)
    if any(_ENTRY.fullmatch(argument) for argument in arguments) and not first.endswith(".sh"):
        return _from_arguments(arguments)
    if is_file or first == "-" or not re.search(r"\s.*=", first, re.S):
        return _from_script(_read(first), "standard input" if first == "-" else first, rest)
    return _from_script(first if re.search("main_|_main", first) else f"main_ppo {first}", "the command", rest)


def _read(name: str) -> str:
    try:
        if name == "-":
            return read_text(sys.stdin.buffer, "Standard input", MAX_SCRIPT_MIB)
        with Path(name).open("rb") as file:
            return read_text(file, name, MAX_SCRIPT_MIB)
    except OSError as error:
        raise UsageError(f"{name} is neither KEY=VALUE nor a script that can be read: {first_line(error)}") from error


def _from_script(text: str, name: str, arguments: list[str]) -> Launch:
    evaluator = Evaluator(text, name, arguments, os.environ)
    launches = [command for command in evaluator.commands if _is_launch(command)]
    if not launches:
        assumed = f" ({evaluator.notes[0].rstrip('.')})" if evaluator.notes else ""
        raise UsageError(f"Found no `python -m verl.trainer.main_ppo KEY=VALUE ...` that {name} would run{assumed}.")
    launch = _from_arguments(launches[0].arguments)
    # Whether or not the script passes "$@" on.
    launch.overrides += [argument for argument in arguments if _is_override(argument)]
    launch.notes += evaluator.notes
    if len(launches) > 1:
        launch.notes.append(f"It launches verl {len(launches)} times. This is the first, on line {launches[0].line}.")
    for command in evaluator.commands:
        if _is_override(command.arguments[0]):
            keys = ", ".join(argument.partition("=")[0] for argument in command.arguments if _is_override(argument))
            launch.notes.append(
                f"line {command.line}: a comment or a missing backslash ends the command before it, "
                f"so verl never got {keys}."
            )
    launch.notes = list(dict.fromkeys(launch.notes))
    return launch


def _is_launch(command: Command) -> bool:
    program, *arguments = command.arguments
    has_entry = any(_ENTRY.fullmatch(argument) for argument in command.arguments)
    names_the_actor = any(argument.lstrip("+").startswith("actor_rollout_ref.") for argument in arguments)
    return not _is_override(program) and any(map(_is_override, arguments)) and (has_entry or names_the_actor)


def _from_arguments(arguments: list[str]) -> Launch:
    launch = Launch()
    entry = next((at for at, argument in enumerate(arguments) if _ENTRY.fullmatch(argument)), None)
    if entry is not None and "main_ppo" not in arguments[entry]:
        launch.notes.append(f"{arguments[entry]} has code and defaults of its own. Its keys are read as main_ppo's.")
    start = next(at for at, word in enumerate(arguments) if _is_override(word)) if entry is None else entry + 1
    words = iter(arguments[start:])
    for word in words:
        flag, _, value = word.partition("=")
        if _is_override(word):
            launch.overrides.append(word)
        elif flag in ("--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd"):
            value = value or next(words, "")
            if flag in ("--config-name", "-cn") and not _STOCK_CONFIG.fullmatch(value.strip("'\"")):
                launch.notes.append(f"The Hydra config {value} is not read. Add what it sets as KEY=VALUE.")
        elif without_unset(word).strip(" \\"):
            shown = " ".join(unknown_parts(word)) or flag[:60]
            launch.notes.append(f"The argument {shown} is not KEY=VALUE, and is left out.")
    return launch


def _is_override(argument: str) -> bool:
    return bool(OVERRIDE.fullmatch(argument))
