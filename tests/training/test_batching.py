import torch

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
    batches = Batching(2, 3, None).mini(rollout)
    first, second = torch.tensor(batches).view(2, 24).tolist()

    assert [len(rollout.group[rows].unique()) for rows in batches] == [2] * 6
    assert sorted(first) == sorted(second) == list(range(24)) and first != second


def test_blocks_cover_each_token_once_and_at_most_double_them():
    batch = rollout_of([(1,) * length for length in (3, 1000, 1, 4, 0, 513, 5)], 1).batch
    column, copy = torch.arange(len(batch.ids)), torch.zeros(len(batch.ids), dtype=torch.long)
    for block in batch.blocks():
        block.write(copy, block.pad(copy) + block.pad(column))

    assert torch.equal(copy, column) and torch.equal(batch.own_part(batch.whole(column)), column)
    assert sum(block.is_token.numel() for block in batch.blocks()) <= 2 * len(column)
