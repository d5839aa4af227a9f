"""A run in words: what the model will read, how the batches divide, and where the memory goes."""

import math
from collections.abc import Sequence

from lightning.pytorch import Trainer

from lit_rlhf.checks.capacity import gib
from lit_rlhf.checks.memory import estimate_memory
from lit_rlhf.checks.setup import Data, Setup
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.modules.rl import RLHFModule
from lit_rlhf.report.words import counted, shortened
from lit_rlhf.rollout import Prompt

MEASURED_PROMPTS, MEASURED_WITH_IMAGES = 10_000, 200
SHOWN_CHARACTERS = 2000
_BINS, _BAR = 8, 40


def spread_over(prompts: Sequence[Prompt], count: int) -> list[Prompt]:
    """At most `count` of them, from all over the files."""
    return list(prompts[:: math.ceil(len(prompts) / count) or 1])


def measured_prompts(data: RolloutDataModule) -> list[Prompt]:
    """With their ids. Images take far longer than text, so fewer prompts are measured where there are any."""
    has_images = data.host.policy_source.processor is not None
    some = spread_over(data.train_batches.prompts, MEASURED_WITH_IMAGES if has_images else MEASURED_PROMPTS)
    return data.encoder.encode_images(some)


def configured_iterations(data: Data, trainer: Trainer) -> float:
    limit, batches = trainer.limit_train_batches, len(data.train_batches)
    epoch = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    limits = (trainer.max_steps, (trainer.max_epochs or -1) * epoch)
    return min((limit for limit in limits if limit >= 0), default=math.inf)


def first_prompt(data: RolloutDataModule) -> list[str]:
    (prompt,), tokenizer = data.encoder.encode_images(data.train_batches.prompts[:1]), data.tokenizer
    text = tokenizer.decode(
        getattr(prompt.ids, "unexpanded", prompt.ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
    )
    stops = [*tokenizer.convert_ids_to_tokens(sorted(data.sampling.stop_ids)), *map(repr, data.sampling.stop_strings)]
    ends = [*map(str, stops), f"{data.sampling.max_new_tokens} tokens"]
    truth = "none" if prompt.ground_truth is None else f"{prompt.ground_truth!r:.200}"
    return [
        f"{prompt.origin}, as the model reads it:",
        *(f"| {line}" for line in shortened(text, SHOWN_CHARACTERS).split("\n")),
        f"Its ground truth is {truth}. A response ends at {' or '.join(ends)}.",
    ]


def prompt_lengths(data: RolloutDataModule) -> list[str]:
    prompts = data.train_batches.prompts
    lengths = [len(prompt.ids) for prompt in measured_prompts(data)]
    return histogram(lengths, len(prompts), len(data.val_batches.prompts))


def histogram(lengths: list[int], for_training: int, for_validation: int) -> list[str]:
    lengths = sorted(lengths)
    shortest, longest = lengths[0], lengths[-1]
    width = math.ceil((longest - shortest + 1) / _BINS)
    starts = range(shortest, longest + 1, width)
    counts = [sum(start <= length < start + width for length in lengths) for start in starts]
    which = "" if len(lengths) == for_training else f" of {len(lengths):,} from all over the files"
    return [
        f"{for_training:,} for training and {for_validation:,} for validation.",
        f"Tokens{which}: {shortest} to {longest}, median {lengths[len(lengths) // 2]}, "
        f"99% within {lengths[math.ceil(0.99 * len(lengths)) - 1]}.",
        *(
            f"{start:>6} to {start + width - 1:<6}{'#' * math.ceil(_BAR * count / max(counts)):<{_BAR}} {count:,}"
            for start, count in zip(starts, counts, strict=True)
        ),
    ]


def batch_arithmetic(module: RLHFModule, data: RolloutDataModule, trainer: Trainer, setup: Setup) -> list[str]:
    prompts, epochs, per_epoch = data.prompts_per_iteration, module.batching.update_epochs, len(data.train_batches)
    per_update, replicas = setup.responses / setup.updates, setup.ranks // setup.dims.replica_size
    iterations, left_over = configured_iterations(data, trainer), len(data.train_batches.prompts) % prompts
    sharers = (
        counted(replicas, "rank")
        if setup.dims.replica_size == 1
        else f"{counted(replicas, 'model-parallel group')} of {setup.dims.replica_size}"
    )
    times = "once" if epochs == 1 else f"{epochs} times"
    sizes, length = estimate_memory(setup).sizes, "no set length"
    if math.isfinite(iterations):
        updates = iterations * epochs * setup.updates
        passes = counted(float(f"{iterations / per_epoch:.3g}"), "epoch", decimals=9)
        length = f"{counted(iterations, 'iteration')}: {passes} and {counted(updates, 'update')}"
    return [
        f"An iteration samples {counted(prompts, 'prompt')} × {setup.samples_per_prompt} = "
        f"{counted(setup.responses, 'response')}, of up to {setup.response_tokens:,} tokens.",
        f"It learns from them {times}, in {counted(setup.updates, 'update')} of {counted(per_update, 'response')}.",
        f"An update runs on {sharers}, in passes of up to {sizes.micro_batch_tokens:,} tokens a rank, "
        f"with logits for {sizes.logit_chunk_tokens:,} at a time.",
        f"An epoch is {counted(per_epoch, 'iteration')}" + (f", with {left_over} left over." if left_over else "."),
        f"The run has {length}.",
    ]


def memory_table(setup: Setup) -> list[str]:
    estimate, machine = estimate_memory(setup), setup.machine
    named = ({"sampling": estimate.sampling} if setup.engine else {}) | {"training": estimate.training}
    phases = list(named.values())
    parts = sorted(
        {part for each in phases for part in each}, key=lambda part: (-max(each.get(part, 0) for each in phases), part)
    )
    rows = [(part, *(gib(each[part]) if part in each else "" for each in phases)) for part in parts]
    rows.append(("in all", *(gib(sum(each.values())) for each in phases)))
    if room := machine.gpu or machine.host:
        rows.append(("there is", *[gib(room)] * len(phases)))
    where = (
        f"each of {counted(setup.ranks, 'GPU')}"
        if machine.gpu
        else f"{counted(setup.ranks_per_node, 'rank')} on the CPU"
    )
    engine = f", {type(setup.engine).__name__}" if setup.engine else ""
    lines = [
        f"An estimate for {where}, with {setup.policy.parameters:,} parameters{engine} "
        f"and sequences of {setup.longest:,} tokens.",
        *(f"{part:<16}" + "".join(f"{cell:>13}" for cell in cells) for part, *cells in [("", *named), *rows]),
    ]
    if estimate.offloaded:
        lines.append(f"Offloading takes {gib(estimate.offloaded)} of each node's host memory.")
    if estimate.snapshots:
        lines.append(f"Rollback's snapshots take {gib(estimate.snapshots)} a node: of host memory, or else of disk.")
    return lines
