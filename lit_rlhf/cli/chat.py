r"""`lit-rlhf chat MODEL`

It drops the oldest exchanges when the context is full. From a pipe, it answers each line by itself and on one line,
with line breaks spelt `\n`. A model with no chat template continues each line as text.
"""

import argparse
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_rlhf.cli import printable, tell
from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.errors import UsageError, require_between, require_positive
from lit_rlhf.history.config import CONFIG_FILE, parse_config
from lit_rlhf.images import ImageFile
from lit_rlhf.report.words import visible

if TYPE_CHECKING:
    from lit_rlhf.sampling.conversation import Conversation


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rlhf chat", description="Talk to a model. From a pipe, each line is answered by itself, on one line."
    )
    option = parser.add_argument
    option("model", metavar="MODEL", help="a model's name or folder, or a run folder")
    option("--system_prompt", help="by default, the one that the run trained with")
    option(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="show it with the first line, or with each from a pipe",
    )
    option("--plain", action="store_true", help="continue each line as text, even if the model has a chat template")
    option("--max_new_tokens", type=int, default=1024, help="the longest answer, as far as the model has room")
    option("--temperature", type=float, default=0.7, help="0 is greedy")
    option("--top_p", type=float, default=1.0, help="the probability mass of nucleus sampling")
    option("--seed", type=int, default=0, help="the same seed and lines give the same answers")
    option("--trust_remote_code", action="store_true", help="run code from the model's repository")
    return parser


def run(arguments: list[str]) -> None:
    options = parse_arguments(make_parser(), arguments)
    require_positive(max_new_tokens=options.max_new_tokens, top_p=options.top_p)
    require_between(0, temperature=options.temperature, seed=options.seed)
    require_between(0, 1, top_p=options.top_p)

    from lit_rlhf.cli.paths import final_policy
    from lit_rlhf.host import ModelSource
    from lit_rlhf.sampling.conversation import Conversation

    of_run = _data_options(Path(options.model))
    with plain_terminal():
        conversation = Conversation(
            ModelSource(final_policy(options.model), options.trust_remote_code),
            options.system_prompt or of_run.get("system_prompt"),
            of_run.get("chat_template_args") or {},
            options.plain,
            options.max_new_tokens,
            options.temperature,
            options.top_p,
            options.seed,
        )
        (_talk if sys.stdin.isatty() else _answer_lines)(conversation, list(map(conversation.image, options.image)))


def _data_options(run_folder: Path) -> dict[str, Any]:
    file = run_folder / CONFIG_FILE
    data = parse_config(file.read_text("utf-8", "replace")).get("data") if file.is_file() else None
    return data if isinstance(data, dict) else {}


def _answer_lines(conversation: "Conversation", images: list[ImageFile]) -> None:
    """A blank line gets a blank one, so that the lines of both stay in step."""
    for line in sys.stdin:
        conversation.forget()
        text = line.rstrip("\r\n").removeprefix("\ufeff")
        print(printable(conversation.answer(text, images=images)) if text.strip() else "", flush=True)


def _talk(conversation: "Conversation", images: list[ImageFile]) -> None:
    with suppress(ImportError):
        import_module("readline")  # which gives `input` its editing keys
    print("/new starts again, and /image FILE adds an image to your next line.", file=sys.stderr)
    print("Ctrl-C cuts an answer short, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            command, _, argument = (line := input("> ")).strip().partition(" ")
            try:
                if command == "/new" and not argument:
                    conversation.forget()
                elif command == "/image":
                    images.append(conversation.image(argument.strip().strip("'\"")))
                elif command:
                    shown, images = images, []
                    with suppress(KeyboardInterrupt):
                        conversation.answer(line, lambda piece: print(visible(piece), end="", flush=True), shown)
                    print("\n")
            except UsageError as error:
                tell("error", error)
    print(file=sys.stderr)
