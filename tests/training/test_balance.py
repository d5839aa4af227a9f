import math
import random
from types import SimpleNamespace

import pytest
import torch

from benchmarks.balance import lockstep_ratios
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.packing import Packing
from lit_rlhf.training.balance import Packer

BY_TOKENS = Flops(1, 0, 0)


def plan(prompts, lengths, budget, replicas=1, packing=None, **more):
    """Each step's rows, by replica. `prompts` has the length of each group's."""
    size = len(lengths) // len(prompts)
    ids = [(group,) * length for group, length in enumerate(prompts) for _ in range(size)]
    packer = Packer(ids, lengths, packing or Packing(math.inf), BY_TOKENS, replicas, budget, **more)
    return [[sorted(load.rows) for load in step] for step in packer.plan(range(len(lengths)))]


@pytest.mark.filterwarnings("ignore:.*attention window")
@pytest.mark.parametrize("replicas", [1, 2, 3, 16])
@pytest.mark.parametrize("longest_packed", [0, 9, 99])
def test_ranks_get_equally_many_micro_batches_within_the_budget(replicas, longest_packed):
    lengths, packing = random.Random(replicas).choices(range(1, 12), k=12), Packing(longest_packed)
    steps = plan([1, 2, 3, 4], lengths, 20, replicas, packing)
    micro_batches = [rows for step in steps for rows in step]

    assert set(map(len, steps)) == {replicas}
    assert sorted(row for rows in micro_batches for row in rows) == list(range(12))
    model = SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32)
    for rows in micro_batches:
        prompts = tuple((row // 3,) * (1 + row // 3) for row in rows)
        sequences = Sequences(prompts, tuple((1,) * lengths[row] for row in rows), 12)
        assert packing.lay_out(sequences, model).inputs["input_ids"].numel() <= 20


def test_a_group_is_cut_only_if_it_does_not_fit_alone():
    steps = plan([1, 2, 3], [4, 4, 4, 4, 4, 4, 9, 9, 9], budget=22)
    assert sorted(rows for (rows,) in steps) == [[0, 1, 2], [3, 4, 5], [6, 7], [8]]


def test_micro_batches_are_about_equally_long():
    assert [len(rows) for (rows,) in plan([3] * 10, [8] * 10, budget=90)] == [5, 5]


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("prompt", [900, 4000])
def test_a_long_prompt_is_computed_once(prompt, replicas):
    steps = plan([prompt] * 2, [64] * 8 + [100] * 8, 1024, replicas)
    assert sorted(rows for step in steps for rows in step) == [list(range(8)), list(range(8, 16))]


def test_but_not_beyond_what_is_known_to_fit():
    assert [len(rows) for (rows,) in plan([900], [64] * 8, 1024, ceiling=1200)] == [4, 4]


def test_one_group_is_shared_out_rather_than_leave_ranks_idle():
    assert [list(map(len, step)) for step in plan([10], [100] * 8, 1024, replicas=4)] == [[2, 2, 2, 2]]


def test_a_long_response_is_not_padded_together_with_very_many_short_ones():
    lengths = [8000] + [2] * 2047
    assert max(len(rows) for (rows,) in plan([2], lengths, 16384) if 0 in rows) <= 32


@pytest.mark.parametrize(("layout", "mean", "bar"), [((8, 1024, 1), 2400, 1.1), ((64, 8192, 16), 6400, 1.2)])
def test_ranks_hardly_wait_for_each_other(layout, mean, bar):
    ratios = lockstep_ratios(*layout, mean, budget=32768, seed=99)
    assert max(ratios.arithmetic, ratios.tokens) <= bar


def test_where_one_response_outlasts_a_ranks_share_they_wait_for_little_else():
    ratios = lockstep_ratios(64, 8192, 16, mean=2400, budget=32768, seed=99)
    assert ratios.arithmetic <= 1.05 * ratios.its_floor
