"""Under FSDP2 in bf16, a network gets its micro-batch as it is, with all that rides on it."""

import pytest
from lightning.pytorch import Callback

from lit_rlhf import ShardedStrategy
from lit_rlhf.images import ImageFile, MultimodalIds
from lit_rlhf.models.layout import Sequences
from tests.models.test_routing import PerturbsBeforeUpdating, train
from tests.parallel.launch import on_ranks, report
from tests.tiny import read_metrics


class ShowsAnImage(Callback):
    def on_train_end(self, trainer, module):
        prompt = MultimodalIds((1, 2), [ImageFile("a.png", "row 1", 8, 8)])
        module.actor.forward = lambda sequences: sequences.prompts == (prompt,)
        self.has_arrived = module.actor(Sequences((prompt,), ((3,),), 1))


def on_each_rank(folder, policy):
    layout, shows = {"devices": 2, "strategy": ShardedStrategy(expert_parallel_size=2)}, ShowsAnImage()
    train(folder, policy, "auto", PerturbsBeforeUpdating(), shows, precision="bf16-mixed", **layout)
    report(folder, shows.has_arrived)


@pytest.fixture(scope="module")
def launched(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("bf16")
    return on_ranks(on_each_rank, folder, tiny("qwen3_moe")), read_metrics(folder)


def test_a_prompt_keeps_its_images(launched):
    assert launched[0] == [True, True]


def test_the_updates_replay_the_first_pass(launched):
    assert float(launched[1][0]["experts/overruled_fraction"]) > 0.8
