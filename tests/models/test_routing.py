"""Routing replay in one process, with a router that is perturbed between the passes."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from lit_rlhf import RLHFModule, UsageError
from lit_rlhf.engines import Completion, TorchEngine
from lit_rlhf.engines.vllm_options import read_experts
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.experts import stacked_experts
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.routing import Routers, Routing, replay_obstacle
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.training.expert_load import expert_metrics
from tests.models.test_actor import BATCH
from tests.tiny import ODD_ARCHITECTURES, Gradients, Run, build_model, variety

FAMILIES = ("qwen3_moe", "mixtral", "deepseek_v3", "deepseek_v2", "gpt_oss", "jamba", "qwen3_next")
SEVERAL_UPDATES = {"algorithm": "grpo", "mini_batches": 2, "actor_lr": 0, "micro_batch_tokens": 20}
SEVERAL_UPDATES |= {"gradient_checkpointing": True, "kl_estimator": "exact"}


def routers_of(model):
    return [weight for name, weight in model.named_parameters() if name.endswith((".gate.weight", ".router.weight"))]


@torch.no_grad()
def perturb(model):
    for weight in routers_of(model):
        weight.neg_()


class PerturbsBeforeUpdating(Callback):
    def on_train_start(self, trainer, module):
        evaluate = module._evaluate
        module._evaluate = lambda *args, **kwargs: (evaluate(*args, **kwargs), perturb(module.actor))[0]


class OtherRouters(TorchEngine):
    """Reports experts as vLLM does: for all layers, dense or not, and all tokens but the last."""

    def __init__(self, policy, perturbed=True):
        super().__init__()
        self.reporter = AutoModelForCausalLM.from_pretrained(policy)
        if perturbed:
            perturb(self.reporter)

    def ask_for_experts(self):
        pass

    def generate(self, requests, sampling):
        pairs = zip(requests, super().generate(requests, sampling), strict=True)
        return [replace(done, experts=self.experts_of(request.prompt + done.ids[:-1])) for request, done in pairs]

    @torch.no_grad()
    def experts_of(self, ids):
        _, asked = asked_for(self.reporter, lambda: self.reporter(torch.tensor([ids])))
        dense = self.reporter.config.num_hidden_layers - len(asked)
        return torch.stack([asked[0] * 0] * dense + asked, dim=1).to(torch.uint8)


def asked_for(model, work):
    """What `work` gives, and the choices that reach the experts meanwhile."""
    asked = []
    hooks = [each.register_forward_pre_hook(lambda _, given: asked.append(given[1])) for each in stacked_experts(model)]
    result = work()
    for hook in hooks:
        hook.remove()
    return result, asked


def update(actor, routing):
    """The log-probs, the routers' gradient, and the response tokens' experts, in the recomputation too."""

    def work():
        actor.zero_grad()
        logprobs = actor(replace(BATCH, routing=routing)).logprobs
        logprobs.sum().backward()
        return logprobs.detach()

    logprobs, asked = asked_for(actor, work)
    assert len(asked) == 2 * len(actor.routers.layers)
    return logprobs, [w.grad for w in routers_of(actor)], torch.stack(asked)[:, actor._lay_out(BATCH).read_at]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "is_padded"), [*((family, False) for family in FAMILIES), ("qwen3_moe", True)])
def test_a_perturbed_router_keeps_its_experts_and_still_learns(tmp_path, monkeypatch, family, is_padded):
    in_groups = ODD_ARCHITECTURES["deepseek_v3"] | {"topk_method": "group_limited_greedy"}
    monkeypatch.setitem(ODD_ARCHITECTURES, "deepseek_v2", in_groups)
    actor = Actor(ModelSource(build_model(tmp_path, family))).train()
    actor.packing = Packing(longest=0) if is_padded else actor.packing
    actor.watch_routers()
    actor.checkpoint_activations()
    actor.place(ParallelDims())
    old, gradients, first = update(actor, routing := Routing(actor.routers))

    torch.testing.assert_close(update(actor, routing), (old, gradients, first), atol=1e-6, rtol=0)
    assert expert_metrics(actor)["experts/overruled_fraction"] == 0

    perturb(actor)
    new, gradients, replayed = update(actor, routing)
    assert torch.equal(replayed, first) and expert_metrics(actor)["experts/overruled_fraction"] > 0.5
    assert all(gradient.abs().max() > 1e-4 for gradient in gradients) and not torch.equal(new, old)
    assert (update(actor, None)[2] != first).float().mean() > 0.5


def test_the_load_counts_the_response_tokens(tiny):
    actor = Actor(ModelSource(tiny("qwen3_moe")))
    actor.watch_routers()
    with torch.no_grad():
        actor(BATCH)
    assert expert_metrics(actor) == {}

    _, asked = asked_for(actor, lambda: actor(BATCH))
    counts = torch.stack([each[actor._lay_out(BATCH).read_at].flatten().bincount(minlength=4) for each in asked])
    expected = float((counts.amax(1) / (2 * BATCH.lengths.sum() / 4)).mean())
    assert expert_metrics(actor)["experts/max_load"] == pytest.approx(expected) and expected > 1

    torch.nn.init.zeros_(actor.backbone.layers[0].mlp.gate.weight)  # all tokens then tie in the same way
    actor(BATCH)
    assert expert_metrics(actor)["experts/idle_fraction"] == (2 + int((counts[1] == 0).sum())) / 8


def train(folder, policy, mode, *callbacks, model=(), data=(), **trainer):
    recorder, data = Gradients(), {"samples_per_prompt": 3, "rewards": [variety]} | dict(data)
    model = SEVERAL_UPDATES | {"routing_replay": mode} | dict(model)
    run = Run(folder, policy, model, data, [recorder, *callbacks], max_steps=1, enable_checkpointing=False, **trainer)
    return recorder.updates, run


def test_with_no_change_of_weights_the_ratio_is_1_and_the_gradient_the_usual_one(tmp_path, tiny):
    (updates, run), (expected, _) = (train(tmp_path / mode, tiny("deepseek_v3"), mode) for mode in ("auto", "none"))
    assert run.column("kl/step")[0] < 1e-10 and run.column("actor/clip_fraction") == [0]
    torch.testing.assert_close(updates, expected, atol=1e-6, rtol=0)


def test_by_default_a_run_replays_its_first_pass(tmp_path, tiny):
    runs = (train(tmp_path / mode, tiny("qwen3_moe"), mode, PerturbsBeforeUpdating())[1] for mode in ("auto", "none"))
    replayed, free = runs
    assert replayed.column("experts/overruled_fraction")[0] > 0.9 and free.column("experts/overruled_fraction") == [0]
    assert 0 < replayed.column("kl/step")[0] < free.column("kl/step")[0]


async def two_turns(episode):
    await episode.generate(max_new_tokens=2)
    episode.add([5])
    await episode.generate(max_new_tokens=2)
    episode.add([6])


@pytest.mark.parametrize("data", [{}, {"rollout_function": two_turns}], ids=["one turn", "two turns"])
def test_each_token_goes_to_the_samplers_experts(tmp_path, tiny, data):
    policy, checked = tiny("deepseek_v3"), []
    engine = OtherRouters(policy)

    class Compares(Callback):
        def on_train_start(self, trainer, module):
            loss = module._actor_loss

            def compare(rollout, sequences, known):
                result, asked = asked_for(module.actor, lambda: loss(rollout, sequences, known))
                got = torch.stack(asked, dim=1)[module.actor._lay_out(sequences).read_at]
                rows = zip(sequences.prompts, sequences.responses, got.split(list(sequences.lengths)), strict=True)
                for (prompt, response, own), mask in zip(rows, known.mask, strict=True):
                    expected = engine.experts_of((*prompt, *response[:-1].tolist()))[len(prompt) - 1 :, 1:]
                    checked.append(torch.equal(own[mask[: len(own)]], expected[mask[: len(own)]].long()))
                return result

            module._actor_loss = compare

    _, run = train(tmp_path, policy, "sampler", Compares(), model={"max_engine_kl": 9}, data=data | {"engine": engine})
    assert checked == [True] * 12 and run.column("experts/overruled_fraction")[0] > 0.5
    assert run.column("kl/step")[0] < 1e-10


def test_a_cut_or_resumed_response_keeps_each_tokens_experts():
    first = Completion((1, 2, 3), (0.0,) * 3, "abort", experts=torch.zeros(2 + 2, 1, 1))
    rest = Completion((4, 5), (0.0,) * 2, "stop", experts=torch.ones(2 + 4, 1, 1))
    assert first.followed_by(rest).cut(4, "stop").experts.flatten().tolist() == [0, 0, 0, 0, 1]


def test_a_servers_experts_are_decoded():
    np.save(file := io.BytesIO(), routed := np.array([[[300, 2]]], dtype=np.uint16))
    for given in (routed, base64.b64encode(file.getvalue()).decode()):
        assert read_experts(given).tolist() == [[[300, 2]]]


def test_a_sampler_that_gives_no_experts_is_named(tmp_path, tiny):
    with pytest.raises(UsageError, match="routing_replay is sampler, but TorchEngine does not say"):
        train(tmp_path / "torch", tiny("qwen3_moe"), "sampler")
    engine = TorchEngine()
    engine.ask_for_experts = lambda: None
    with pytest.raises(UsageError, match=r"the engine gave no experts.*--enable-return-routed-experts"):
        train(tmp_path / "server", tiny("qwen3_moe"), "sampler", data={"engine": engine})


def test_a_model_that_cannot_replay_is_named_without_its_weights(tmp_path, tiny):
    policy = build_model(tmp_path, "phimoe")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="routing_replay must be none for phimoe, as its routers take no top-k"):
        RLHFModule(policy, routing_replay="trainer").plan_rollouts(4, 1)
    with pytest.warns(UserWarning, match="There is no routing replay for phimoe"):
        RLHFModule(policy).plan_rollouts(4, 1)
    with pytest.warns(UserWarning, match="routing_replay has no effect, as llama has no experts"):
        assert not RLHFModule(tiny("llama"), routing_replay="sampler").plan_rollouts(4, 1).needs_experts


def test_a_router_that_may_skip_the_experts_is_named(tmp_path, monkeypatch):
    sizes = {"num_layers": 1, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16, "moe_topk": 2, "zero_expert_num": 2}
    latent = {name: size for name, size in ODD_ARCHITECTURES["deepseek_v3"].items() if name != "num_hidden_layers"}
    monkeypatch.setitem(ODD_ARCHITECTURES, "longcat_flash", latent | sizes)
    actor = Actor(ModelSource(build_model(tmp_path, "longcat_flash")))
    actor.watch_routers()
    if actor.routers is None:
        pytest.skip("in this transformers its experts have code of their own, which is named earlier")
    actor(routed := replace(BATCH, routing=Routing(actor.routers)))
    with pytest.warns(UserWarning, match="routing_replay has no effect on longcat_flash"):
        actor(routed)


@pytest.mark.skipif("inkling2_loop_text" not in CONFIG_MAPPING, reason="needs a newer transformers")
def test_layers_that_run_several_times_cannot_replay():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("inkling2_loop_text"))
    assert "run several times" in replay_obstacle(model)


def test_padding_is_spread_over_the_ranks_of_expert_parallel(tiny):
    routers = Routers(AutoModelForCausalLM.from_pretrained(tiny("deepseek_v3")))
    assert routers.blank(1).tolist() == [[[0, 4], [0, 4]]]
