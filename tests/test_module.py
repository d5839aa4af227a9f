import functools
import math
import shutil

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from transformers import AutoModelForSequenceClassification, GenerationConfig

from lit_rlhf import RLHFModule, RolloutDataModule, UsageError
from tests.tiny import EOS, PROMPTS, WORDS, Gradients, Run, build_model, read_jsonl, share_of_a

GRPO = {"algorithm": "grpo"}
GROUPS = {"samples_per_prompt": 8}


def twice_the_scores(episodes):
    return 2 * episodes.scores


def reinforce(tokens, clip):
    return -tokens.advantages * tokens.logprobs


@pytest.mark.parametrize(("algorithm", "optimizers"), [("ppo", 2), ("grpo", 1)])
def test_an_iteration_is_one_step_however_many_updates_it_has(fit, algorithm, optimizers):
    recorder = Gradients()
    model = {"algorithm": algorithm, "update_epochs": 2, "mini_batches": 2}
    run = fit(model=model, callbacks=[recorder], max_steps=6, checkpoint_every=2, keep_checkpoints=9)

    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert (len(recorder.rollouts), len(recorder.updates)) == (6, 6 * 4 * optimizers)
    assert [path.name for path in run.trainer.run_folder.checkpoints()] == [f"step_00000{step}" for step in (2, 4, 6)]
    assert (run.module.critic is None) == (algorithm == "grpo")


def test_in_the_critics_warm_up_the_actor_stands_still(fit):
    run = fit(model={"critic_warmup_iterations": 2, "mini_batches": 1}, data=GROUPS, max_steps=3)

    assert [kl > 1e-9 for kl in run.column("kl/step")] == [False, False, True]
    assert len(run.column("critic/loss")) == 3 and len(run.column("actor/pg_loss")) == 1


def test_the_schedule_runs_by_iteration(fit):
    model = {"lr_schedule": "linear", "lr_warmup_iterations": 1, "final_lr_factor": 0.4, "critic_lr": 1e-2}
    run = fit(model=model, max_steps=4)

    assert run.column("actor/lr") == pytest.approx([0.5e-3, 1e-3, 0.8e-3, 0.6e-3])
    assert run.column("critic/lr") == pytest.approx([0.5e-2, 1e-2, 0.8e-2, 0.6e-2])


def test_the_gradient_is_clipped_after_callbacks_saw_it(fit):
    recorder = Gradients()
    run = fit(model=GRPO | {"max_grad_norm": 0.01}, callbacks=[recorder], max_steps=1)

    moments = [state["exp_avg"] for state in run.trainer.optimizers[0].state.values()]
    assert torch.nn.utils.get_total_norm(moments) == pytest.approx(0.1 * 0.01, rel=1e-3)
    seen = torch.nn.utils.get_total_norm(recorder.updates[0].values())
    assert seen > 0.1 and run.column("actor/grad_norm") == pytest.approx([float(seen)])


def test_the_step_kl_of_a_single_update_is_measured_afterwards(fit):
    gentle, rough = (fit(model=GRPO | {"actor_lr": lr}, max_steps=1).column("kl/step")[0] for lr in (1e-4, 1e-3))
    assert rough / gentle == pytest.approx(100, rel=0.5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradient_checkpointing_runs_each_block_again(fit, checkpointing):
    class Count(Callback):
        calls = 0

        def on_train_start(self, trainer, module):
            module.actor.lm.transformer.h[0].ln_1.register_forward_hook(self.count)

        def count(self, *_):
            self.calls += torch.is_grad_enabled()

    count = Count()
    fit(model=GRPO | {"gradient_checkpointing": checkpointing}, callbacks=[count], max_steps=1)
    assert count.calls == 1 + checkpointing


def test_without_a_reference_there_is_no_kl_to_it(fit):
    run = fit(model=GRPO | {"use_reference": False})
    assert run.module.reference is None
    assert (run.column("kl/ref"), run.column("kl/coef")) == ([], [0, 0])


def test_a_checkpoint_leaves_the_reference_out(fit):
    assert {name.split(".")[0] for name in fit().weights()} == {"actor", "critic"}


def test_a_critic_of_another_architecture_learns(fit, tiny):
    run = fit(model={"critic": tiny("llama"), "critic_lr": 1e-3, "actor_lr": 0}, data=GROUPS, max_steps=1)
    assert run.module.critic.backbone.config.model_type == "llama"
    assert run.module.critic.head.weight.abs().sum() > 0


def test_a_critic_with_another_vocabulary_is_refused(fit, tmp_path):
    with pytest.raises(UsageError, match="another vocabulary"):
        fit(model={"critic": build_model(tmp_path / "critic", words=WORDS[::-1])})


def test_a_users_advantage_and_loss_load_by_import_path(fit):
    def gradient(**model):
        recorder = Gradients()
        fit(model=GRPO | {"kl_coef": 0} | model, data=GROUPS, callbacks=[recorder], max_steps=1)
        return recorder.updates[0]

    own = gradient(advantage="tests.test_module.twice_the_scores", policy_loss="tests.test_module:reinforce")
    plain = gradient(advantage="reinforce_pp", whiten_advantages=False)

    torch.testing.assert_close(own, {name: 2 * grad for name, grad in plain.items()}, atol=1e-6, rtol=1e-4)


@pytest.fixture(scope="module")
def weights_after(tmp_path_factory, tiny):
    @functools.cache
    def weights_after(**model):
        model, data = {"critic_lr": 1e-3} | model, {"samples_per_prompt": 2}
        return Run(tmp_path_factory.mktemp("option"), tiny(), model, data, enable_checkpointing=False).weights()

    return weights_after


@pytest.mark.parametrize(
    "option",
    [
        {"kl_coef": 0.5},
        {"kl_in": "loss"},
        {"gamma": 0.5},
        {"lam": 0.5},
        {"whiten_advantages": False},
        {"clip_low": 0.001},
        {"clip_high": 0.001},
        {"value_clip": 0.001},
        {"policy_loss": "cispo", "clip_high": 0.001},
        {"loss_aggregation": "seq-mean-token-mean"},
        {"weight_decay": 0.5},
        {"adam_betas": (0.5, 0.5)},
        {"max_grad_norm": None},
        {"kl_in": "loss", "kl_anchor": "previous", "use_reference": False},
    ],
    ids=str,
)
def test_each_option_changes_the_result(weights_after, option):
    before, after = weights_after(**{"kl_coef": 0} if "kl_anchor" in option else {}), weights_after(**option)
    assert max((before[name] - after[name]).abs().max() for name in before) > 1e-5


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (GRPO | {"critic_lr": 1e-5}, "critic_lr has no effect with algorithm grpo"),
        (GRPO | {"clip_high": 0.28}, "clip_high has no effect with one update"),
        ({"mini_batches": 1, "value_clip": 0.5}, "value_clip has no effect with one update"),
        (GRPO | {"kl_anchor": "previous"}, "kl_anchor has no effect with one update"),
        ({"use_reference": False, "kl_estimator": "k3"}, "kl_estimator has no effect while use_reference"),
        ({"final_lr_factor": 0.1}, "final_lr_factor has no effect while lr_schedule"),
        (GRPO | {"clip_high": 0.28, "update_epochs": 2}, None),
    ],
)
def test_an_option_without_effect_says_so(tiny, options, warning, usage_warnings):
    RLHFModule(tiny(), **options).plan_rollouts(4, None)
    assert [warning in message for message in usage_warnings()] == [True] * bool(warning)


def test_top_k_is_named_in_a_warning_and_the_ratio_stays_one(fit):
    with pytest.warns(UserWarning, match="With top_k"):
        run = fit(data={"top_k": 2})
    assert max(run.column("kl/engine")) < 1e-8


def test_every_stop_id_of_the_generation_config_ends_a_response(fit, tmp_path):
    policy, recorder = build_model(tmp_path / "model"), Gradients()
    GenerationConfig(eos_token_id=[7]).save_pretrained(policy)
    fit(policy=policy, data={"samples_per_prompt": 16}, callbacks=[recorder], max_steps=1)

    ends = {(sample.response_ids[-1] in (EOS, 7), sample.truncated) for sample in recorder.rollouts[0].samples}
    assert ends == {(True, False), (False, True)}
    assert {EOS, 7} <= {sample.response_ids[-1] for sample in recorder.rollouts[0].samples}


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_a_batch_with_no_score_changes_nothing(fit, algorithm):
    with pytest.warns(UserWarning, match="no response got a score"):
        run = fit(model={"algorithm": algorithm}, data={"rewards": [lambda response: None]})

    assert all(map(math.isnan, run.column("reward/score"))) and run.column("kl/ref") == [0, 0]
    assert {row["score"] for row in read_jsonl(run.folder / "rollouts/step_000001.jsonl")} == {None}


def test_a_plain_lightning_trainer_trains_saves_and_validates(tiny, tmp_path):
    def data():
        return RolloutDataModule(PROMPTS, PROMPTS, [share_of_a], prompts_per_iteration=8, max_new_tokens=6)

    trainer = Trainer(max_steps=3, default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    trainer.fit(RLHFModule(tiny(), actor_lr=1e-2), data())
    score, saved = trainer.callback_metrics["val/score"], trainer.checkpoint_callback.best_model_path

    (again,) = trainer.validate(RLHFModule(tiny()), data(), ckpt_path=saved, verbose=False)
    assert saved.endswith("step=3.ckpt") and again["val/score"] == score
    loaded = RLHFModule.load_from_checkpoint(saved, policy=tiny())
    torch.testing.assert_close(loaded.actor.state_dict(), trainer.lightning_module.actor.state_dict())


def test_a_policy_with_missing_weights_is_refused(fit, tmp_path):
    scorer = build_model(tmp_path / "scorer", "llama", auto_class=AutoModelForSequenceClassification)
    with pytest.raises(UsageError, match=r"lacks 1 of .* such as lm_head\.weight"):
        fit(policy=scorer)


def test_a_token_that_the_model_cannot_embed_is_named(fit, tmp_path):
    with pytest.raises(UsageError, match=r"line \d has the token id 1\d, but the model embeds only 12"):
        fit(policy=build_model(tmp_path / "model", vocab_size=12))


def test_a_resume_cannot_swap_the_reference_or_add_a_critic(fit, tiny, tmp_path):
    options = {"folder": fit(model=GRPO).folder, "ckpt_path": "last", "max_steps": 3}
    with pytest.raises(UsageError, match="which has other weights"):
        fit(policy=build_model(tmp_path / "other", initializer_range=0.05), model=GRPO, **options)
    with pytest.raises(UsageError, match="no critic to resume"):
        fit(**options)
    assert fit(policy=shutil.copytree(tiny(), tmp_path / "moved"), model=GRPO, **options).column("step") == [1, 2, 3]


def test_dr_grpo_divides_by_the_length_limit_and_not_by_the_longest_response(fit):
    def norm(limit):
        data = {"max_new_tokens": limit, "stop_strings": list("abcdefghijklm")}
        run = fit(model={"algorithm": "dr_grpo"}, data=data, max_steps=1)
        assert run.column("response/truncated") == [0]
        return run.column("actor/grad_norm")[0]

    assert norm(6) == pytest.approx(2 * norm(12)) and norm(6) > 0


def test_the_models_load_whatever_device_lightning_has_made_the_default(tiny):
    module = RLHFModule(tiny())
    with torch.device("meta"):  # as with one GPU
        module.configure_model()
    assert {parameter.device.type for parameter in module.parameters()} == {"cpu"}
