"""A run on demonstrations or pairs in words: what the model will read, and what it will be trained on."""

from collections.abc import Iterator
from itertools import groupby

from lightning.pytorch import Trainer

from lit_rlhf.checks.memory import estimate_memory
from lit_rlhf.checks.overview import (
    MEASURED_WITH_IMAGES,
    SHOWN_CHARACTERS,
    configured_iterations,
    histogram,
    spread_over,
)
from lit_rlhf.checks.setup import Setup
from lit_rlhf.data.datamodules import SupervisedDataModule
from lit_rlhf.modules.supervised import SupervisedModule
from lit_rlhf.report.words import counted, shortened
from lit_rlhf.rollout import Prompt

MEASURED_ROWS = 2000


def measured_rows(data: SupervisedDataModule) -> list[Prompt]:
    has_images = data.encoder.turns.prompts.require_processor().most_images
    return spread_over(data.train_batches.prompts, MEASURED_WITH_IMAGES if has_images else MEASURED_ROWS)


def first_row(data: SupervisedDataModule) -> list[str]:
    row, is_scored = data.train_batches.prompts[0], data.encoder.is_scored
    sequences = data.encoder(row)
    titles = ["chosen:", "rejected:"] if data.layouts.of_pairs else ["and:" * bool(at) for at in range(len(sequences))]
    marks = "It is scored at the last token shown." if is_scored else "It is trained on what is ⟦in brackets⟧."
    lines = [f"{row.origin}, as the model reads it. {marks}"]
    for title, (ids, is_trained, *_) in zip(titles, sequences, strict=True):
        runs = groupby(
            zip(ids[: -1 if is_scored else None].tolist(), is_trained, strict=False), key=lambda pair: pair[1]
        )
        pieces = ((trained, data.tokenizer.decode([token for token, _ in run])) for trained, run in runs)
        text = shortened("".join(f"⟦{piece}⟧" if trained else piece for trained, piece in pieces), SHOWN_CHARACTERS)
        lines += [*filter(None, [title]), *(f"| {line}" for line in text.split("\n"))]
    return lines


def row_lengths(data: SupervisedDataModule) -> list[str]:
    rows = data.train_batches.prompts
    lengths = [max(len(each.ids) for each in data.encoder(row)) for row in measured_rows(data)]
    return histogram(lengths, len(rows), len(data.val_batches.prompts))


def batch_arithmetic(data: SupervisedDataModule, trainer: Trainer, setup: Setup) -> list[str]:
    iterations, sizes = configured_iterations(data, trainer), estimate_memory(setup).sizes
    return [
        f"An iteration is one update on {counted(data.batch_size, 'row')}, shared by {counted(setup.ranks, 'rank')}, "
        f"in passes of up to {sizes.micro_batch_tokens:,} tokens a rank.",
        f"An epoch is {counted(len(data.train_batches), 'iteration')}.",
        f"The run has {counted(iterations, 'iteration') if iterations < float('inf') else 'no set length'}.",
    ]


def misleading_settings(module: SupervisedModule, data: SupervisedDataModule, trainer: Trainer) -> Iterator[str]:
    rate, warmup = module.peak_lrs[module.trained_role], module.schedule.warmup_iterations
    if rate >= module.ruinous_lr and not module.lora:
        yield f"lr is {rate:g}, which usually wrecks a pretrained model. Try {module.usual_lr:g}."
    if warmup >= (iterations := configured_iterations(data, trainer)):
        yield f"lr_warmup_iterations is {warmup}, and the run has {iterations:g}. Shorten the warm-up."
    if not data.val_batches:
        yield "Without data.val_files, nothing shows whether the model overfits."
    if data.tokenizer.chat_template and isinstance(data.train_batches.prompts[0].content, str):
        yield "The model has a chat template, but the rows go in as plain text. If it was tuned so, set data.chat."
