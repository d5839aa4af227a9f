import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from lit_rlhf import UsageError
from lit_rlhf.callbacks import ReferenceReset, Rollback
from lit_rlhf.cli import main
from lit_rlhf.conditions import Above
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.lora import Lora, adapted_layers
from lit_rlhf.parallel.untrusted import TensorReader
from tests.tiny import Gradients, build_model, variety

LORA = {"lora_rank": 2, "actor_lr": 1e-2}
DENSE = {"rewards": [variety]}  # so that the very first batch has a gradient
IDS = torch.tensor([[3, 4, 5, 6, 7]])


def logprobs(model):
    return model(IDS).logits[0, :-1].log_softmax(-1).gather(-1, IDS[0, 1:, None])[:, 0]


def live(policy):
    return policy(Sequences(((3,),), ((4, 5, 6, 7),), 4)).logprobs[0]


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "qwen3_moe"])
def test_engine_result_and_exports_hold_the_adapted_policy_and_the_reference_is_the_base(fit, tiny, architecture):
    run = fit(architecture, model=LORA, data=DENSE, max_steps=3)
    base = logprobs(AutoModelForCausalLM.from_pretrained(tiny(architecture)))
    assert main(["export", str(run.folder), str(run.folder / "merged")]) == 0
    assert main(["export", str(run.folder), str(run.folder / "adapter"), "--adapter"]) == 0
    models = [AutoModelForCausalLM.from_pretrained(run.folder / name) for name in ("policy", "merged")]

    assert min(run.column("kl/step")) > 1e-6 and max(run.column("kl/engine")) < 1e-9
    for model in (*models, AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")):
        torch.testing.assert_close(logprobs(model), live(run.module.actor), atol=1e-5, rtol=0)
    torch.testing.assert_close(live(run.module.reference), base, atol=1e-5, rtol=0)
    assert (live(run.module.actor) - base).abs().max() > 1e-3


def test_only_adapters_and_the_value_head_are_trained_saved_and_snapshotted(fit):
    gradients, rollback = Gradients(), Rollback(Above("step", 99))
    run = fit("llama", model=LORA | {"lora_targets": ["q_proj"]}, callbacks=[gradients, rollback])
    saved = TensorReader(run.folder / "checkpoints/step_000002").entries()
    snapshot = [name for name in rollback.snapshots.healthy.tensors if not name.startswith("optimizer")]

    for names in (saved, snapshot, gradients.updates[0] | gradients.updates[1]):
        assert {"q_proj.lora_" in name or "critic.head" in name for name in names} == {True}
        assert {name.split(".")[name.startswith("optimizer")] for name in names} == {"actor", "critic"}


def test_a_rollback_and_a_resume_restore_the_adapters(fit):
    def train(**options):
        rollback = Rollback(Above("step", 1.5, cooldown=99))
        return fit("llama", model=LORA, data=DENSE, callbacks=[rollback], max_steps=4, checkpoint_every=1, **options)

    unbroken = train(keep_checkpoints=4)
    resumed = train(ckpt_path=unbroken.folder / "checkpoints/step_000003")

    assert unbroken.column("kl/ref")[2] == 0 != unbroken.column("kl/ref")[1]
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": LORA | {"lora_targets": ["qproj"]}}, "no linear layer 'qproj'. Did you mean 'q_proj'"),
        ({"model": {"lora_alpha": 8}}, "need lora_rank"),
        ({"model": LORA, "callbacks": [ReferenceReset(every=1)]}, "ReferenceReset cannot work with lora_rank"),
    ],
)
def test_mistakes_are_named(fit, options, cause):
    with pytest.raises(UsageError, match=cause):
        fit("llama", **options)


def test_adapters_are_not_merged_into_other_weights(fit, tmp_path, capsys):
    run = fit("llama", model=LORA, max_steps=1)
    other = build_model(tmp_path / "other", "llama", initializer_range=0.2)

    assert main(["export", str(run.folder), str(tmp_path / "out"), "--base", other]) == 2
    assert "other weights" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("architecture", ["phimoe", "qwen3_moe"])
def test_routers_get_no_adapter_and_frozen_experts_are_named(tiny, architecture):
    with pytest.warns(UserWarning, match=f"LoRA leaves the experts of {architecture} frozen"):
        actor = Actor(ModelSource(tiny(architecture)), lora=Lora(2, 4.0))
    assert {name.rpartition(".")[2] for name in adapted_layers(actor)} == {"q_proj", "k_proj", "v_proj", "o_proj"}
