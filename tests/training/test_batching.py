import random
from types import SimpleNamespace

import pytest
import torch

from lit_rlhf.models.packing import Packing
from lit_rlhf.parallel import ranks
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.training.batching import Batching


def rollout_of(responses, size, scores=None):
    prompts = [Prompt("", ids=(group,) * (1 + group % 5)) for group in range(len(responses))]
    samples = [Sample(prompts[row // size], "", ids) for row, ids in enumerate(responses)]
    scores = [Scores(score) for score in scores or [0] * len(samples)]
    return Rollout.collate(samples, [[0.0] * len(ids) for ids in responses], scores, size)


def test_the_mask_keeps_a_stop_token_that_is_also_the_pad():
    assert rollout_of([(5, 6, 2), (1,) * 5], 1).loss_mask[0].tolist() == [True, True, True, False, False]


def test_mini_batches_cover_each_epoch_and_keep_groups_together():
    rollout = rollout_of([(1,)] * 24, 4)
    batches = Batching(2, 3, None, 100).mini(rollout)

    assert [len(rollout.group[rows].unique()) for rows in batches] == [2] * 6
    assert sorted(torch.cat(batches[:3]).tolist()) == sorted(torch.cat(batches[3:]).tolist()) == list(range(24))
    assert not torch.equal(torch.cat(batches[:3]), torch.cat(batches[3:]))


@pytest.mark.filterwarnings("ignore:.*attention window")
@pytest.mark.parametrize("world", [1, 2, 3, 16])
@pytest.mark.parametrize("longest_packed", [0, 9, 99])
def test_ranks_get_equally_many_micro_batches_within_the_budget(monkeypatch, world, longest_packed):
    lengths = random.Random(world).choices(range(1, 12), k=12)
    rollout = rollout_of([(1,) * length for length in lengths], 3)
    monkeypatch.setattr(ranks, "world_size", lambda: world)
    plans = []
    for rank in range(world):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        plans.append(Batching(1, 1, None, 20).micro(rollout, torch.arange(12), Packing(longest_packed)))

    micro_batches = [micro for plan in plans for micro in plan]
    assert len(set(map(len, plans))) == 1
    assert [row for micro in micro_batches for row in range(12)[micro.at]] == list(range(12))
    model = SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32)
    assert all(
        Packing(longest_packed).lay_out(m.sequences, model).inputs["input_ids"].numel() <= 20 for m in micro_batches
    )


def test_a_group_is_cut_only_if_it_does_not_fit_alone():
    rollout = rollout_of([(1,) * length for length in (4, 4, 4, 4, 4, 4, 9, 9, 9)], 3)
    micro_batches = Batching(1, 1, None, 22).micro(rollout, torch.arange(9), Packing(99))
    assert [micro.at.stop for micro in micro_batches] == [3, 6, 8, 9]


def test_micro_batches_are_about_equally_long():
    rollout = rollout_of([(1,) * 8] * 10, 1)
    micro_batches = Batching(1, 1, None, 90).micro(rollout, torch.arange(10), Packing(99))
    assert [micro.at.stop for micro in micro_batches] == [5, 10]
