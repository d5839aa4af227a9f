"""A made-up run, and the ways in which trainers would write it."""

import csv
import json
import random
import struct

from tensorboard.compat.proto.event_pb2 import Event

# Ours, TRL's and verl's.
NAMES = [
    ("reward/score", "reward", "critic/score/mean"),
    ("actor/entropy", "entropy", "actor/entropy"),
    ("actor/grad_norm", "grad_norm", "actor/grad_norm"),
    ("actor/lr", "learning_rate", "actor/lr"),
    ("kl/ref", "kl", "actor/kl_loss"),
    ("response/length", "completions/mean_length", "response_length/mean"),
]
TRL, VERL = ({names[0]: names[at] for names in NAMES} for at in (1, 2))
FILLERS = 14  # which makes as many metrics as TRL logs


def made_up(steps, collapse_at=None, first=1, seed=0):
    """It learns, and from `collapse_at` on its score is gone and its entropy has blown up."""
    dice, rows = random.Random(seed), []
    for step in range(first, steps + 1):
        is_bad = collapse_at is not None and step >= collapse_at
        levels = [0.02 if is_bad else 0.2 + 0.6 * step / (step + 20), 6.0 if is_bad else 1.0, 0.5, 3e-6, 0.01, 200.0]
        row = {name: level * dice.gauss(1, 0.03) for (name, *_), level in zip(NAMES, levels, strict=True)}
        rows.append((step, row | {"actor/lr": 3e-6} | {f"other/{at}": dice.random() for at in range(FILLERS)}))
    return rows


def named(row, names, prefix=""):
    return {prefix + names.get(name, name): value for name, value in row.items()}


def verl_lines(rows):
    pairs = ((step, (f"{name}:{value}" for name, value in named(row, VERL).items())) for step, row in rows)
    return "".join(f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - {' - '.join(row)}\n" for step, row in pairs)


def verl_console(path, rows):
    path.write_text(verl_lines(rows))


def verl_file(path, rows):
    path.write_text("".join(json.dumps({"step": step, "data": named(row, VERL)}) + "\n" for step, row in rows))


def trl_state(path, rows):
    history = [named(row, TRL) | {"epoch": step / 1000, "step": step} for step, row in rows]
    path.write_text(json.dumps({"global_step": rows[-1][0], "log_history": history, "max_steps": 10**6}, indent=2))


def trl_console(path, rows, has_bar=True):
    with path.open("w") as file:
        for step, row in rows:
            bar = f"\r  0%|          | {step}/1000000 [00:01<00:08,  9.17it/s]" * has_bar
            shown = {name: f"{value:.4g}" for name, value in (named(row, TRL) | {"epoch": step / 1000}).items()}
            file.write(f"{bar}\r{shown}\n{bar}")


def wandb_export(path, rows):
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, ["_step", "train/global_step", *named(rows[0][1], TRL, "train/")])
        table.writeheader()
        for call, (step, row) in enumerate(rows):
            table.writerow({"_step": 7 * call, "train/global_step": step} | named(row, TRL, "train/"))


def event_file(path, rows):
    """With no checksums, which would take minutes."""
    with path.open("wb") as file:

        def write(event):
            data = event.SerializeToString()
            file.write(struct.pack("<Q4x", len(data)) + data + bytes(4))

        write(Event(wall_time=1, file_version="brain.Event:2"))
        for step, row in rows:
            for tag, value in named(row, TRL, "train/").items():
                write(Event(wall_time=1, step=step, summary={"value": [{"tag": tag, "simple_value": value}]}))


FORMATS = {each.__name__: each for each in (verl_console, verl_file, trl_state, trl_console, wandb_export, event_file)}
