"""Cuts a rollout into mini-batches, one for each update, and those into micro-batches that fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.packing import Packing
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.grid import ONE_PROCESS, Grid
from lit_rlhf.rollout import Rollout, Sample


@dataclass(frozen=True)
class MicroBatch:
    at: slice  # its place among the rows that were cut up
    sequences: Sequences


@dataclass(frozen=True)
class Batching:
    update_epochs: int
    mini_batches: int
    mini_batch_responses: int | None
    micro_batch_tokens: int

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def updates_per_epoch(self, responses: int) -> int:
        if self.mini_batch_responses is None:
            return min(self.mini_batches, responses)
        if responses % self.mini_batch_responses:
            raise UsageError(
                f"mini_batch_responses is {self.mini_batch_responses}, which does not divide the {responses} "
                "responses of an iteration (prompts_per_iteration × samples_per_prompt)."
            )
        return responses // self.mini_batch_responses

    def mini(self, rollout: Rollout) -> list[Tensor]:
        """The rows of each update, over all epochs. Groups stay together, so that they share their prompt."""
        stream = torch.Generator().manual_seed(rollout.seed)
        group, count = rollout.group.cpu(), self.updates_per_epoch(len(rollout))
        batches: list[Tensor] = []
        for _ in range(self.update_epochs):
            place = torch.randperm(rollout.group_count, generator=stream)
            batches += place[group].argsort(stable=True).tensor_split(count)
        return batches

    def micro(self, rollout: Rollout, rows: Tensor, packing: Packing, grid: Grid = ONE_PROCESS) -> list[MicroBatch]:
        """This rank's part of `rows`. All ranks get equally many, some empty, or FSDP2 would hang."""
        samples = [rollout.samples[row] for row in rows.tolist()]
        by_team = _split_by_tokens(samples, ranks.world_size() // grid.team_size)
        plans = [_cut_evenly(samples, run, self.micro_batch_tokens, grid.sequence_size, packing) for run in by_team]
        own = plans[ranks.rank() // grid.team_size]
        own += [slice(0, 0)] * (max(map(len, plans)) - len(own))
        return [MicroBatch(at, _sequences(samples[at], rollout.loss_mask.shape[1])) for at in own]


def _sequences(samples: Sequence[Sample], width: int) -> Sequences:
    return Sequences(tuple(s.prompt.ids for s in samples), tuple(s.response_ids for s in samples), width)


def _shares_prompt(samples: Sequence[Sample], row: int) -> bool:
    return samples[row].prompt.ids == samples[row - 1].prompt.ids


def _length(sample: Sample) -> int:
    return len(sample.prompt.ids) + len(sample.response_ids)


def _added_tokens(samples: Sequence[Sample], row: int, start: int) -> int:
    """What `row` adds to a packed row that begins at `start`."""
    shares_prompt = row > start and _shares_prompt(samples, row)
    return len(samples[row].response_ids) if shares_prompt else _length(samples[row])


def _split_by_tokens(samples: Sequence[Sample], count: int) -> list[range]:
    """`count` runs of rows with about equally many tokens."""
    tokens = torch.tensor([_added_tokens(samples, row, 0) for row in range(len(samples))], dtype=torch.float64)
    middles = (tokens.cumsum(0) - tokens / 2) / tokens.sum()
    edges = torch.searchsorted(middles, torch.arange(count + 1) / count).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


def _cut_evenly(samples: Sequence[Sample], rows: range, budget: int, parts: int, packing: Packing) -> list[slice]:
    """The longest run sets the peak of memory, so shorten it while that takes no more runs and no more tokens."""

    def cost(runs: list[slice]) -> tuple[int, int]:
        return len(runs), sum(run.start > rows.start and _shares_prompt(samples, run.start) for run in runs)

    best = _cut(samples, rows, budget, parts, packing)
    while len(best) > 1 and (budget := budget * 9 // 10):
        if cost(shorter := _cut(samples, rows, budget, parts, packing)) != cost(best):
            break
        best = shorter
    return best


def _cut(samples: Sequence[Sample], rows: range, budget: int, parts: int, packing: Packing) -> list[slice]:
    """Runs of rows within each of `parts` ranks' budget. A sequence that exceeds it alone gets a run to itself."""
    runs, start = [], rows.start
    while start < rows.stop:
        stop = _first_left_out(samples, range(start, rows.stop), budget, parts, packing)
        # A group that the cut falls in goes whole to the next run, where its prompt is computed once.
        whole = (row for row in range(stop, start, -1) if row == rows.stop or not _shares_prompt(samples, row))
        runs.append(slice(start, start := next(whole, stop)))
    return runs


def _first_left_out(samples: Sequence[Sample], rows: range, budget: int, parts: int, packing: Packing) -> int:
    """The first of `rows` that does not fit, or that the model cannot take in one pass with the others."""
    packed = longest = 0
    for row in rows:
        packed += _added_tokens(samples, row, rows.start)
        longest = max(longest, _length(samples[row]))
        tokens = packed / parts if longest <= packing.longest else longest * (row + 1 - rows.start)
        is_welcome = packing.may_share_pass(_length(samples[rows.start]), _length(samples[row]))
        if row > rows.start and (tokens > budget or not is_welcome):
            return row
    return rows.stop
