"""The hold, the experiments and the anchor on two real ranks, whose weights are shards."""

import torch
from lightning.pytorch import Callback

from lit_rlhf.callbacks import Leash
from lit_rlhf.parallel.fsdp import local
from tests.causes.troubles import ONSET, Grader, rollback, settings
from tests.parallel.launch import on_ranks, report
from tests.tiny import Run, read_jsonl, read_metrics


class Wipe(Callback):
    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == ONSET + 3:
            local(module.actor.lm.get_output_embeddings().weight).zero_()


def on_each_rank(folder, policy, options):
    guards = [rollback(), Leash("step < 0", after_rollbacks=1), Wipe()]
    report(folder, Run(folder / "run", policy, callbacks=guards, **options).trainer.global_step)


def test_the_ranks_find_the_same_causes_and_stay_in_step(tmp_path, tiny):
    options = settings(tmp_path, ONSET + 8, {"rewards": [Grader("flipped", ONSET + 2)]}, devices=2)
    assert on_ranks(on_each_rank, tmp_path, tiny(), options) == [ONSET + 8] * 2

    events, last = read_jsonl(tmp_path / "run/events.jsonl"), read_metrics(tmp_path / "run")[-1]
    assert [event["cause"] for event in events if "cause" in event] == ["reward broken", "policy"]
    assert 0 < abs(float(last["kl/anchor"])) < 0.2 and float(last["kl/engine"]) < 1e-8
