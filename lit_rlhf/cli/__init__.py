"""The `lit-rlhf` command. It dispatches before it imports torch."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TextIO

from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.history.secrets import masked

COMMANDS = {
    "fit": "train a model: RL, or with --task sft, reward or dpo",
    "validate": "score a model or a checkpoint on the validation files",
    "check": "find what would fail, without training",
    "compare": "say whether one model scores better than another on the validation prompts",
    "chat": "talk to a model or a run's policy",
    "report": "write one HTML page on a run of this or another trainer, or on several",
    "watch": "follow a run of this or another trainer, and run a command at its first alarm",
    "export": "write a checkpoint as a Hugging Face model folder",
    "prompts": "print a prompt file as it is read",
    "score": "try a reward on a file of responses",
    "from-verl": "turn a verl command or launch script into a config",
    "init": "write the packaged configs, presets and sample prompts into a folder",
    "replay": "print the events that a preset's callbacks would have raised on a finished run",
    "calibrate": "print a preset with thresholds fitted to a healthy run",
}
_CONFIGURED = ("fit", "validate", "check")
_LONGEST_MESSAGE = 1200  # characters


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(_help())
        elif command == "--version":
            print(import_module("importlib.metadata").version("lit-rlhf"))
        elif command in _CONFIGURED and {"-h", "--help"} & set(arguments):
            print(import_module(f"{__name__}.options").help_text(command, COMMANDS[command], arguments))
        elif command in COMMANDS:
            return import_module(f"{__name__}.{command.replace('-', '_')}").run(arguments) or 0
        else:
            raise UsageError(f"There is no command {command!r}.{suggest(command, COMMANDS)} See lit-rlhf --help.")
    except UsageError as error:
        tell("error", error)
        return 2
    except BrokenPipeError:
        discard_output(sys.stdout)
        return 1
    except OSError as error:
        if error.filename is None:
            raise
        tell("error", f"Cannot use {error.filename}: {error.strerror}.")
        return 2
    return 0


def tell(kind: str, message: object) -> None:
    """One line on standard error, with no key in it. Of a long one both ends stay, as the advice comes last."""
    text, half = printable(masked(str(message))), _LONGEST_MESSAGE // 2
    print(f"{kind}: {text if len(text) <= 2 * half else f'{text[:half]} [...] {text[-half:]}'}", file=sys.stderr)


def discard_output(output: TextIO) -> None:
    """Once its reader has gone, as after `| head`. Python would else complain as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())


def printable(text: str) -> str:
    """One line, with control characters spelt out, since it may quote a user's file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _help() -> str:
    commands = "\n".join(f"  {name:<10} {purpose}" for name, purpose in COMMANDS.items())
    return f"usage: lit-rlhf COMMAND [options]\n\n{commands}\n\nlit-rlhf COMMAND --help lists a command's options."
