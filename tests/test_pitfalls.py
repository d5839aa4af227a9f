"""Faults known from other trainers whose checks span several parts, with the numbers worked out beforehand."""

import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule
from lit_rlhf.algorithms.kl import k3
from lit_rlhf.callbacks import EarlyStop
from lit_rlhf.engines import TorchEngine
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.packing import Packing
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from tests.parallel.launch import on_ranks, report
from tests.tiny import PROMPTS, Gradients, Run, build_model, build_tokenizer, variety, write_jsonl

pytestmark = pytest.mark.slow

A = 3  # the id of "a"
ONCE = {"max_steps": 1, "enable_checkpointing": False}


@torch.no_grad()
def fix_logits(gpt2, logits):
    """Whatever it reads, it gives these to "a", "b" and so on, and no chance to the rest."""
    gpt2.transformer.ln_f.weight.zero_()
    gpt2.transformer.ln_f.bias.zero_()[0] = 1
    gpt2.lm_head.weight[:, 0] = -50
    gpt2.lm_head.weight[A : A + len(logits), 0] = torch.tensor(logits)


class FirstToken(Callback):
    """Fixes both models' logits, and notes what each part of a run makes of the token "a"."""

    def __init__(self, policy, reference):
        self.policy, self.reference = policy, reference

    def on_train_start(self, trainer, module):
        fix_logits(module.actor.lm, self.policy)
        fix_logits(module.reference.lm, self.reference)
        module.objective.add_term("spy", self.note_loss)
        module.reference.register_forward_hook(lambda _, __, stats: setattr(self, "ref", stats))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.row = [sample.response_ids for sample in batch.samples].index((A,))
        self.sampler = float(batch.engine_logprobs[self.row])

    def note_loss(self, tokens):
        self.old, self.new = tokens.old_logprobs[self.row].item(), tokens.logprobs[self.row].item()


def first_token(fit, policy, reference, **data):
    seen, data = FirstToken(policy, reference), data | {"prompts_per_iteration": 1, "samples_per_prompt": 16}
    run = fit(model={"mini_batches": 1}, data=data | {"max_new_tokens": 1}, callbacks=[seen], **ONCE)
    return run, seen, seen.ref.logprobs[seen.row].item()


def logs(*probabilities):
    return list(map(math.log, probabilities))


def test_top_k_makes_the_sampled_kl_negative_and_is_named_for_it(fit):
    with pytest.warns(UserWarning, match="With top_k.*kl/ref can be negative"):
        run, seen, ref = first_token(fit, logs(0.4, 0.3, 0.3), logs(0.8, 0.1, 0.1), top_k=1)
    fix_logits(run.module.actor.lm, seen.policy)  # as before its update
    one = Sequences(((A,),), ((A,),), 1)
    exact = run.module.actor(one, reference=run.module.reference(one, lend_logits=True)).exact_kl

    assert exact.item() == pytest.approx(0.382, abs=1e-3)
    assert run.column("kl/ref") == pytest.approx([-0.693], abs=1e-3)
    assert k3(torch.tensor(seen.old), torch.tensor(ref)).item() == pytest.approx(0.307, abs=1e-3)


def test_all_four_logprobs_have_the_temperature(fit):
    _, seen, ref = first_token(fit, [2.0, 0.0], [2.0, 0.0], temperature=0.5)
    assert [seen.sampler, seen.old, seen.new, ref] == pytest.approx([-0.0181] * 4, abs=1e-4)


@pytest.mark.filterwarnings("ignore:With top_k")
def test_under_top_k_the_ratio_is_one_where_the_naive_one_is_not(fit):
    run, seen, _ = first_token(fit, logs(0.5, 0.3, 0.2), logs(0.5, 0.3, 0.2), top_k=2)

    assert math.exp(seen.new - seen.sampler) == pytest.approx(0.8)
    assert math.exp(seen.new - seen.old) == pytest.approx(1) and run.column("kl/engine")[0] < 1e-9


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_neighbour_five_tokens_longer_shifts_no_absolute_position(tiny, is_packed):
    actor, critic = Actor(ModelSource(tiny("gpt2"))), Critic(ModelSource(tiny("gpt2")))
    critic.head.weight.data = torch.linspace(-1, 1, 32)[None]
    if not is_packed:
        actor.packing = critic.packing = Packing(longest=0)
    alone, second = Sequences(((3, 4),), ((5, 6),), 2), Sequences(((7,) * 7, (3, 4)), ((8, 9), (5, 6)), 2)

    torch.testing.assert_close(actor(second).logprobs[1:], actor(alone).logprobs, atol=1e-5, rtol=0)
    torch.testing.assert_close(critic(second)[1:], critic(alone), atol=1e-5, rtol=0)


def test_the_engine_gets_the_ids_that_are_scored_with_one_bos_and_within_the_limit(fit, tmp_path):
    class Recording(TorchEngine):
        def generate(self, requests, sampling):
            sent.extend(request.prompt for request in requests)
            return super().generate(requests, sampling)

    sent, recorder, policy = [], Gradients(), build_model(tmp_path / "model")
    build_tokenizer(adds_bos=True).save_pretrained(policy)
    chats = [[{"role": "user", "content": "a " * (length - 2)}] for length in (16, 17)]
    data = {"train_files": write_jsonl(tmp_path / "prompts.jsonl", ["a " * 9, *chats]), "engine": Recording()}
    data |= {"max_prompt_tokens": 16, "prompts_per_iteration": 2}
    with pytest.warns(UserWarning, match="1 of 3 prompts are over the limit of 16"):
        fit(policy=policy, model={"mini_batches": 1}, data=data, callbacks=[recorder], **ONCE)

    assert sent == [sample.prompt.ids for sample in recorder.rollouts[0].samples]
    assert sorted((len(ids), ids.count(0)) for ids in sent) == [(10, 1), (16, 1)]


class Uneven(RolloutDataModule):
    """Three responses that each need a micro-batch. The second of two ranks gets only the first."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        pairs = [((token,) * 12, (token, 4, 6, 7, 8, 5)[:length]) for token, length in ((9, 5), (10, 6), (11, 4))]
        samples = [Sample(Prompt("p", ids=prompt), "r", response) for prompt, response in pairs]
        logprobs = [[-3.0] * len(response) for _, response in pairs]
        return Rollout.collate(samples, logprobs, list(map(Scores, [self.first_score, 0, 0.25])), 3)


def uneven_gradients(folder, policy, first_score, **trainer):
    recorder, passes = Gradients(), []
    module = RLHFModule(policy, "grpo", use_reference=False, micro_batch_tokens=6, max_engine_kl=99)
    data = Uneven(PROMPTS, None, [variety], 4, max_new_tokens=6)
    data.first_score, backward = first_score, module.manual_backward
    module.manual_backward = lambda loss: passes.append(loss.item()) or backward(loss)
    options = ONCE | {"accelerator": "cpu", "enable_progress_bar": False} | trainer
    RLHFTrainer(folder, callbacks=[recorder], **options).fit(module, datamodule=data)
    return recorder.updates, passes


class States(Callback):
    """This rank's weights and both optimizers' moments, by the step that they follow."""

    def __init__(self):
        self.after = {}

    def on_train_start(self, trainer, module):
        moments = [value for each in trainer.optimizers for state in each.state.values() for value in state.values()]
        self.after[trainer.global_step] = [local(t).clone() for t in (*module.state_dict().values(), *moments)]

    def on_train_batch_end(self, trainer, module, *_):
        self.on_train_start(trainer, module)


def saved_and_loaded(folder, policy):
    states, options = [States(), States()], {"data": {"rewards": [variety]}, "devices": 2}
    model = {"mini_batches": 1, "use_reference": False}
    with torch.compiler.set_stance("force_eager"):  # it is the wrapping that renames weights, and tracing is slow
        Run(folder, policy, model | {"compile": True}, callbacks=states[:1], max_steps=1, **options)
    Run(folder, policy, model, callbacks=states[1:], ckpt_path="last", **options)
    return states[0].after[0], states[0].after[1], states[1].after[1]


class DriftsOnRankOne(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.log("kl", 0.5 * self.global_rank * (batch_idx >= 2), batch_size=1)
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def stopping_step(folder, order):
    callbacks = [EarlyStop(when=["kl > 0.1"]), EarlyStop(when=["kl > 99"], name="never")][::order]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 9, "default_root_dir": folder}
    trainer = Trainer(callbacks=callbacks, **quiet, **options)
    trainer.fit(DriftsOnRankOne(), list(range(9)))
    return trainer.global_step


FIRST_SCORES = {"uneven": 1.0, "masked": math.nan}


def on_each_rank(folder, policy):
    results = {name: uneven_gradients(folder / name, policy, score, devices=2) for name, score in FIRST_SCORES.items()}
    results["saves"] = saved_and_loaded(folder / "saves", policy)
    results["stops"] = [stopping_step(folder / f"stop{order}", order) for order in (1, -1)]
    report(folder, results)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("one_layer"), n_layer=1)


@pytest.fixture(scope="module")
def two(tmp_path_factory, one_layer):
    return on_ranks(on_each_rank, tmp_path_factory.mktemp("pitfall_ranks"), one_layer)


@pytest.mark.parametrize(("case", "with_work"), [("uneven", [2, 1]), ("masked", [2, 0])])
def test_ranks_with_unequal_work_finish_with_one_processs_gradient(two, one_layer, tmp_path, case, with_work):
    expected, _ = uneven_gradients(tmp_path, one_layer, FIRST_SCORES[case])

    assert all(max(grad.abs().max() for grad in update.values()) > 1e-3 for update in expected)
    for result, count in zip(two, with_work, strict=True):
        updates, passes = result[case]
        assert (len(passes), sum(loss != 0 for loss in passes)) == (2, count)
        torch.testing.assert_close(updates, expected, atol=1e-6, rtol=1e-5)


def test_compiled_shards_that_have_generated_load_into_plain_ones_as_they_were_saved(two):
    for start, saved, loaded in (result["saves"] for result in two):
        assert not torch.equal(start[0], saved[0])
        torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


def test_both_ranks_stop_when_one_drifts_whatever_a_second_callback_says(two):
    assert [result["stops"] for result in two] == [[3, 3], [3, 3]]
