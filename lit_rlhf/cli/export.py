"""`lit-rlhf export CHECKPOINT DIR`

It writes the weights, the tokenizer, the chat template and the generation config, and keeps the folder only if its
outputs match the checkpoint's. It runs in one process, which holds the whole model. A LoRA checkpoint needs its base
model.

An export, like a run's `policy/`, keeps the class, tensor names and processor files of the model that the run began
from, and the tensors that training never loads, such as an unused vision tower or a head for speculative decoding.
Those are read from that model's own files. If they are gone, only the text model is written.
"""

import argparse
import sys
from pathlib import Path

from lit_rlhf.cli import printable
from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.errors import UsageError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-rlhf export", description="Write a checkpoint as a Hugging Face folder.")
    option = parser.add_argument
    option("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    option("folder", type=Path, help="a new or empty folder")
    option("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="the type of the weights")
    option("--critic", action="store_true", help="write the critic, which --model.critic can start another run from")
    option("--adapter", action="store_true", help="for LoRA, write the adapter alone instead of merging it")
    option("--base", help="for LoRA, the model that the run began from, if it has moved")
    option("--trust_remote_code", action="store_true", help="run the model's own code, which the checkpoint holds")
    return parser


def run(arguments: list[str]) -> None:
    options = parse_arguments(make_parser(), arguments)
    try:
        folder = options.folder.expanduser().resolve()
    except RuntimeError as error:  # an unknown ~user, or a loop of links
        raise UsageError(f"Cannot write {options.folder}: {error}") from error
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{options.folder} exists and is no empty folder. Choose another.")

    import torch

    from lit_rlhf.run.folder import RunFolder
    from lit_rlhf.training.export import Export

    checkpoint = next(reversed(RunFolder(options.checkpoint).checkpoints()), options.checkpoint)
    with plain_terminal():
        export = Export(checkpoint, "critic" if options.critic else "actor", options.base, options.trust_remote_code)
        dtype = getattr(torch, options.dtype)
        gap = export.write_adapter(folder) if options.adapter else export.write_merged(folder, dtype)
    message = f"Wrote {checkpoint} to {folder}. Its outputs are within {gap:.1g} of the checkpoint's, by norm."
    print(printable(message), file=sys.stderr)
