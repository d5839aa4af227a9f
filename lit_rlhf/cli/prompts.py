"""`lit-rlhf prompts FILE...`

Each line has `prompt`, `ground_truth` and the other columns. On standard error it counts the prompts, and points out
what is easy to miss, such as a no-break space, two spellings of a data source, or a ground truth that a spreadsheet has
turned into a date or written as `2,5`.
"""

import argparse
import json
import re
import sys
from io import TextIOWrapper
from itertools import islice
from typing import Any

from lit_rlhf.cli import discard_output, printable
from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.errors import require_positive, warn
from lit_rlhf.prompts.columns import Columns, Record
from lit_rlhf.prompts.notes import Notes

# JSON leaves these as they are, but a terminal would act on them, or a reader would end the line there.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False, default=str).encode


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-rlhf prompts", description="Print prompts as they are read, as JSON lines.")
    parser.add_argument("files", nargs="+", help="prompt files, or Hugging Face datasets as NAME[:CONFIG][:SPLIT]")
    for option, purpose in {
        "prompt_column": "the column of text or messages; by default prompt, question, problem or messages",
        "ground_truth_column": "by default reward_model.ground_truth, ground_truth or answer",
        "file_encoding": "such as cp1251; by default it is detected",
        "image_column": "by default images or image; false for none",
    }.items():
        parser.add_argument(f"--{option}", f"--data.{option}", metavar="NAME", help=purpose)
    parser.add_argument("--limit", type=int, metavar="N", help="read only the first N prompts")
    return parser


def run(arguments: list[str]) -> None:
    options = parse_arguments(make_parser(), arguments)
    require_positive(limit=options.limit)

    images = False if options.image_column == "false" else options.image_column
    columns = Columns(options.prompt_column, options.ground_truth_column, options.file_encoding, images=images)
    notes = Notes()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
    with plain_warnings():
        try:
            for record in islice(columns.read(options.files), options.limit):
                notes.add(record)
                sys.stdout.write(_line(record))
            sys.stdout.flush()
        except BrokenPipeError:
            discard_output(sys.stdout)
            return
        for warning in notes.warnings():
            warn(warning)
    print(printable(notes.summary()), file=sys.stderr)


def _line(record: Record) -> str:
    row: dict[str, Any] = {"prompt": record.content, "ground_truth": record.ground_truth}
    if record.images:
        row["images"] = [image.path for image in record.images]
    for name in sorted(record.columns):
        row.setdefault(name, record.columns[name])
    try:
        text = _encode(row)
    except ValueError:  # JSON has no NaN
        text = _encode(json.loads(json.dumps(row, default=str), parse_constant=lambda _: None))
    is_safe = text.isascii() and "\x7f" not in text  # far quicker than the search
    return (text if is_safe else _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)) + "\n"
