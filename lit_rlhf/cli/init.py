"""`lit-rlhf init DIR`

It keeps files that you have changed.
"""

import argparse
import shutil
import sys
from pathlib import Path

from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.errors import UsageError, first_line

_FOLDERS = ("configs", "callbacks")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-rlhf init", description="Write configs/ and callbacks/ into a folder.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="by default, the working folder")
    return parser


def run(arguments: list[str]) -> None:
    target = parse_arguments(make_parser(), arguments).folder

    source = starter_folder()
    for file in sorted(file for name in _FOLDERS for file in (source / name).rglob("*") if file.is_file()):
        copy = target / file.relative_to(source)
        try:
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            elif copy.read_bytes() != file.read_bytes():
                print(f"Kept your {copy}, which differs from the packaged one.", file=sys.stderr)
        except OSError as error:
            raise UsageError(f"Cannot write {copy}: {first_line(error)}") from error
    quickstart = "lit-rlhf fit --config configs/sentiment_ppo.yaml --config callbacks/recommended.yaml"
    print(f"In {target.resolve()}, try:\n  {quickstart}", file=sys.stderr)


def starter_folder() -> Path:
    """A wheel carries the folders inside the package; a checkout has them beside it."""
    package = Path(__file__).parents[1]
    return package / "starter" if (package / "starter").is_dir() else package.parent
