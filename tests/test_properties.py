"""Six properties that catch whole families of faults, on seeded random cases and on chosen ones."""

import math
import time
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_rlhf import RLHFModule
from lit_rlhf.algorithms.advantages import ADVANTAGES
from lit_rlhf.algorithms.losses import POLICY_LOSSES, value_loss
from lit_rlhf.algorithms.masked import AGGREGATIONS
from lit_rlhf.algorithms.presets import ALGORITHMS
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.engines import TorchEngine
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.head import TokenStats
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.sizing import PassSizes
from lit_rlhf.parallel.dims import ONE_PROCESS
from lit_rlhf.rewards import FunctionReward
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.sampling.shaping import Shaping
from lit_rlhf.training.balance import Packer
from lit_rlhf.training.experience import Experience
from lit_rlhf.training.runner import Runner
from tests.tiny import PROMPTS, CrashAt, CrashError, Gradients, Unpacked, read_jsonl, read_metrics, variety

pytestmark = pytest.mark.slow

BOTH = pytest.mark.parametrize("architecture", ["gpt2", "llama"])
WARM = {"temperature": 0.7, "samples_per_prompt": 3}
algorithms, architectures = st.sampled_from(list(ALGORITHMS)), st.sampled_from(["gpt2", "llama"])
seeds = st.integers(0, 2**16)


def seeded(examples):
    """The same cases each time. A failing one is not shrunk, which would take many more runs."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


class Ratios(Callback):
    def on_train_start(self, trainer, module):
        self.seen = []
        module.objective.add_term("spy", lambda tokens: self.seen.append((tokens.logprobs - tokens.old_logprobs).exp()))


class Forgetful(TorchEngine):
    """Has weights of its own, and loses them whenever it rests."""

    def load_weights(self, weights):
        super().load_weights(weights)
        self.holds_weights = True

    def rest(self):
        self.holds_weights = False
        for parameter in self.model.parameters():
            parameter.data = torch.zeros_like(parameter)


class FailsToSave(Callback):
    def __init__(self, step):
        self.step = step

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.global_step >= self.step:
            checkpoint["last"] = self  # which is written after the tensors

    def __reduce__(self):
        raise CrashError


def rollout_of(groups, scores, **extras):
    """Each group is a prompt's ids, and those of its responses."""
    samples = [Sample(Prompt("", ids=prompt), "", ids) for prompt, responses in groups for ids in responses]
    logprobs = [[0.0] * len(sample.response_ids) for sample in samples]
    return Rollout.collate(samples, logprobs, list(map(Scores, scores)), len(groups[0][1]), **extras)


@BOTH
@seeded(3)
@given(algorithms, st.floats(0.5, 2), st.sampled_from([None, 3]), st.integers(1, 40), seeds)
@example("grpo", 0.7, None, 1024, 1)
def test_at_learning_rate_zero_every_ratio_is_one_and_every_kl_zero(
    fit, architecture, algorithm, temperature, top_k, micro_batch_tokens, seed
):
    ratios = Ratios()
    model = {"algorithm": algorithm, "actor_lr": 0, "update_epochs": 2, "mini_batch_responses": 2}
    model |= {"gradient_checkpointing": True, "micro_batch_tokens": micro_batch_tokens}
    data = {"samples_per_prompt": 2, "temperature": temperature, "top_k": top_k}
    with pytest.warns(UserWarning, match="With top_k") if top_k else nullcontext():
        run = fit(architecture, model=model, data=data, callbacks=[ratios], seed=seed, enable_checkpointing=False)

    assert sum(map(len, ratios.seen)) == 2 * 2 * 8
    assert max(float((ratio.detach() - 1).abs().max()) for ratio in ratios.seen) < 1e-5
    for name in ("kl/ref", "kl/step", "kl/engine"):
        assert run.column(name) == pytest.approx([0, 0], abs=1e-6)
    assert run.column("actor/clip_fraction") == [0, 0]


actor_in = cache(lambda folder: Actor(ModelSource(folder)).train())
token_ids = st.lists(st.integers(0, 15), min_size=1, max_size=7).map(tuple)


@seeded(25)
@given(
    architecture=architectures,
    groups=st.lists(st.tuples(token_ids, st.tuples(token_ids, token_ids)), min_size=1, max_size=4),
    loss=st.sampled_from(list(POLICY_LOSSES)),
    aggregation=st.sampled_from(AGGREGATIONS),
    packing=st.builds(Packing, st.sampled_from([math.inf, 0, 8]), st.booleans()),
    tokens=st.integers(1, 40),
    chunk=st.integers(1, 9),
    world=st.integers(1, 5),
    seed=seeds,
)
@pytest.mark.filterwarnings("ignore:Sequences longer")
def test_no_split_of_a_batch_changes_the_gradient(
    tiny, architecture, groups, loss, aggregation, packing, tokens, chunk, world, seed
):
    """The ranks take turns in this process. tests/parallel has real ones."""
    rollout = rollout_of(groups, [0] * 2 * len(groups), temperature=0.7)
    batch, rows, stream = rollout.batch, list(range(len(rollout))), torch.Generator().manual_seed(seed)
    advantages, drift = torch.randn(2, len(batch.ids), generator=stream)
    mask = torch.rand(len(batch.ids), generator=stream) < 0.8
    mask[0] = True
    module = RLHFModule("any", "grpo", policy_loss=loss, kl_coef=0.3)
    module.actor = actor = actor_in(tiny(architecture))

    def in_turns(packer, rows, plan=Packer.plan):
        return [[load] for step in plan(replace(packer, replicas=world), rows) for load in step]

    def gradient(packing, tokens, chunk):
        actor.packing, actor.chunk_tokens = packing, chunk
        actor.zero_grad()
        runner = Runner([actor], ONE_PROCESS, PassSizes(tokens, actor.chunk_tokens), torch.Tensor.backward)
        runner.forward_backward(actor, batch, rows, experience, partial(module._actor_loss, rollout))
        return torch.cat([parameter.grad.flatten() for parameter in actor.parameters()])

    actor.packing, runner = (
        Packing(longest=0),
        Runner([actor], ONE_PROCESS, PassSizes(1, actor.chunk_tokens), torch.Tensor.backward),
    )
    now = TokenStats(*runner.forward(actor, batch, partial(actor, temperature=0.7)))
    experience = Experience(mask, advantages, rollout.own_logprobs, ref_logprobs=now.logprobs - drift)
    experience = experience.with_old_policy(now._replace(logprobs=now.logprobs + 0.3 * drift))
    experience = experience.weighed(rollout, rows, aggregation)
    unpadded = gradient(Packing(longest=0), tokens=1, chunk=99)

    assert unpadded.norm() > 0
    with patch.object(Packer, "plan", in_turns):
        assert (gradient(packing, tokens, chunk) - unpadded).norm() < 2e-5 * unpadded.norm()


@BOTH
@pytest.mark.parametrize(
    "model",
    [
        {"algorithm": "ppo"},
        {"algorithm": "ppo", "loss_aggregation": "seq-mean-token-mean"},
        {"algorithm": "grpo", "kl_estimator": "exact"},
        {"algorithm": "gspo"},
    ],
    ids=lambda model: "-".join(model.values()),
)
def test_padding_packing_and_micro_batches_leave_the_gradient_alone(fit, architecture, model):
    def gradients(callbacks=(), **options):
        recorder = Gradients()
        options = model | {"mini_batches": 1} | options
        fit(
            architecture,
            model=options,
            data=WARM,
            callbacks=[recorder, *callbacks],
            max_steps=1,
            enable_checkpointing=False,
        )
        return recorder.updates

    whole = gradients()

    assert all(max(grad.abs().max() for grad in update.values()) > 1e-3 for update in whole)
    for other in (
        gradients([Unpacked()]),
        gradients(micro_batch_tokens=1),
        gradients(micro_batch_tokens=17, logit_chunk_tokens=5, gradient_checkpointing=True),
    ):
        torch.testing.assert_close(other, whole, atol=2e-6, rtol=1e-4)


@BOTH
def test_the_gradient_is_that_of_a_plain_grpo_loop(fit, tiny, architecture):
    recorder = Gradients()
    model = {"algorithm": "grpo", "kl_coef": 0.3, "kl_estimator": "k2"}
    fit(architecture, model=model, data=WARM, callbacks=[recorder], max_steps=1)
    (rollout,) = recorder.rollouts
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny(architecture)) for _ in range(2))
    for parameter in policy.parameters():
        parameter.data *= 1.2

    def logprobs(model, sample):
        ids = sample.response_ids
        logits = model(torch.tensor([sample.prompt.ids + ids])).logits[0, -len(ids) - 1 : -1]
        return (logits / 0.7).log_softmax(-1)[range(len(ids)), ids]

    scores = rollout.scores.view(4, 3)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    losses = [
        -float(advantage) * logprobs(policy, sample)
        + 0.3 * (logprobs(policy, sample) - logprobs(reference, sample).detach()) ** 2 / 2
        for sample, advantage in zip(rollout.samples, advantages, strict=True)
    ]
    torch.cat(losses).mean().backward()

    assert len({len(sample.prompt.ids) for sample in rollout.samples}) > 1
    assert len({len(sample.response_ids) for sample in rollout.samples}) > 1
    expected = {f"actor.lm.{name}": parameter.grad for name, parameter in policy.named_parameters()}
    torch.testing.assert_close(recorder.updates[0], expected, atol=2e-6, rtol=1e-4)


@pytest.fixture(scope="module")
def unbroken_runs():
    """By prompts an iteration. How often a run saves must not change it."""
    return {}


@seeded(2)
@given(st.sampled_from([2, 4, 8]), st.integers(1, 4), st.integers(2, 7), st.sampled_from([FailsToSave, CrashAt]))
@example(4, 2, 2, CrashAt)
@example(4, 2, 4, FailsToSave)
@example(2, 3, 5, CrashAt)
@example(2, 3, 7, CrashAt)
@example(8, 1, 4, CrashAt)
def test_an_interrupted_run_equals_an_unbroken_one(fit, tmp_path_factory, unbroken_runs, prompts, every, step, failure):
    options = {
        "model": {"critic_warmup_iterations": 3, "lr_schedule": "cosine", "mini_batches": 2},
        "data": {"val_files": PROMPTS, "prompts_per_iteration": prompts},
        "checkpoint_every": every,
        "keep_checkpoints": 1,
        "val_check_interval": 2,
        "max_steps": 7,
    }
    unbroken = unbroken_runs[prompts] = unbroken_runs.get(prompts) or fit(**options)
    folder = tmp_path_factory.mktemp("broken")
    with pytest.raises(CrashError):
        fit(folder=folder, callbacks=[failure(step)], **options)
    kept = [int(path.name.removeprefix("step_")) for path in folder.glob("checkpoints/step_*")]
    resumed = fit(folder=folder, ckpt_path="last", **options)

    assert max(kept, default=0) == (step - 1) // every * every
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=0, rtol=0)
    assert read_metrics(resumed.folder, without_times=True) == read_metrics(unbroken.folder, without_times=True)
    for kind in ("rollouts", "validation"):
        files = [sorted((run.folder / kind).iterdir()) for run in (resumed, unbroken)]
        assert list(map(read_jsonl, files[0])) == list(map(read_jsonl, files[1]))


def gradient_without_a_model(module, rollout, seed=0):
    """Of the actor's and the critic's losses, by log-probs and values that have moved since the rollout."""
    stream = torch.Generator().manual_seed(seed)
    batch = rollout.batch
    moved, values, old_values = torch.randn(3, len(batch), max(batch.lengths), generator=stream)
    logprobs, values = (moved + torch.linspace(-2, 2, len(moved))[:, None]).requires_grad_(), values.requires_grad_()
    estimate = module.estimate_advantages(
        rollout, batch.own_part(old_values) if module.algorithm.has_critic else None, None
    )
    mask, advantages, returns = (None if column is None else batch.whole(column) for column in estimate)
    share = module.objective.share(mask)
    loss = module.objective(logprobs, torch.zeros(mask.shape), advantages, mask, share=share).value
    if returns is not None:
        loss = loss + value_loss(values, old_values, returns, module.algorithm.value_clip, share).value
    return torch.cat(torch.autograd.grad(loss, (logprobs, values), materialize_grads=True))


OPTIONS = {
    **dict.fromkeys(["gamma", "lam", "clip_low", "clip_high", "value_clip"], (0.1, 0.5, 0.9)),
    "whiten_advantages": (True, False),
    "loss_aggregation": AGGREGATIONS,
    "policy_loss": tuple(POLICY_LOSSES),
    "advantage": tuple(name for name in ADVANTAGES if name not in ("gae", "reinforce_pp")),
}


@pytest.mark.parametrize("option", OPTIONS)
@seeded(25)
@given(algorithm=algorithms, seed=seeds, data=st.data())
def test_an_option_changes_the_gradient_or_says_that_it_has_no_effect(option, algorithm, seed, data):
    """tests/test_module.py has the options that only a whole run shows."""
    scores, greedy = torch.randn(2, 64, generator=torch.Generator().manual_seed(seed)).double()
    rollout = rollout_of(
        [((1,), [(1,) * length for length in (1, 2, 3, 5)])] * 16, scores.tolist(), greedy_scores=greedy
    )
    values = data.draw(st.permutations(OPTIONS[option]))[:2]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        modules = [RLHFModule("any", algorithm, **{option: value}) for value in values]

    says_so = any(f"{option} has no effect" in str(warning.message) for warning in caught)
    assert says_so == torch.equal(*(gradient_without_a_model(module, rollout, seed) for module in modules))


@pytest.mark.filterwarnings("ignore:.*[Nn]othing (is|was) learnt")
@seeded(100)
@given(algorithms, st.lists(st.floats(), min_size=8, max_size=8), st.booleans())
@example("ppo", [1e39, 0, 1, 0] * 2, False)
@example("grpo", [1e300, -1e300, 1, 0] * 2, True)
@example("remax", [1e-100, 0, 0, 0, 1, 1, 1, 1], True)
def test_no_score_makes_a_gradient_or_a_later_score_infinite(algorithm, scores, normalize):
    groups, greedy = [((1,), [(1,), (1, 2)])] * 2, torch.tensor(scores[4:], dtype=torch.float64)
    shaping = Shaping(False, None, normalize)
    rollout = shaping(rollout_of(groups, scores[:4], greedy_scores=greedy))

    assert gradient_without_a_model(RLHFModule("any", algorithm), rollout).square().isfinite().all()
    later = shaping(rollout_of(groups, [1, 0, 1, 0])).training_scores
    assert later.isfinite().all() and later[0] > later[1]


@pytest.mark.filterwarnings("ignore:(The reward|Nothing is learnt)")
@seeded(2)
@given(algorithms, st.lists(st.floats() | st.sampled_from([None, "words", "raise"]), min_size=4, max_size=4))
@example("ppo", [1e300, "hang", math.nan, "raise"])
def test_no_reward_hangs_or_poisons_a_run(fit, algorithm, misdeeds):
    def reward(prompt, response):
        result = dict(zip("bdil", misdeeds, strict=True)).get(prompt[0], variety(response))
        if result == "raise":
            raise ValueError
        return time.sleep(10**6) if result == "hang" else result

    data = {"rewards": [FunctionReward(reward, timeout=0.5)], "prompts_per_iteration": 8, "samples_per_prompt": 2}
    run = fit(model={"algorithm": algorithm}, data=data, max_steps=1, enable_checkpointing=False)

    assert run.column("step") == [1] and math.isfinite(*run.column("actor/grad_norm"))
    assert all(weight.isfinite().all() for weight in run.weights().values())


@seeded(2)
@given(architectures, st.sampled_from([None, 2]), st.integers(1, 2), st.integers(1, 3), seeds)
def test_engine_and_export_follow_updates_a_rollback_and_a_resume(
    fit, architecture, lora_rank, rollback_at, resume_after, seed
):
    def train(**options):
        model = {"actor_lr": 1e-2, "lora_rank": lora_rank, "mini_batches": 1}
        data = WARM | {"rewards": [variety], "engine": Forgetful()}
        rollback = Rollback(Above("step", rollback_at - 0.5, cooldown=99))
        return fit(architecture, model=model, data=data, callbacks=[rollback], seed=seed, **options)

    run = train(folder=train(max_steps=resume_after).folder, ckpt_path="last", max_steps=4)
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "policy")

    assert [event["step"] for event in run.events if event["action"] == "rollback"] == [rollback_at]
    assert min(run.column("kl/step")) > 1e-7 and run.column("kl/engine") == pytest.approx([0] * 4, abs=1e-9)
    live = run.module.actor(Sequences(((3, 4, 5),), ((6,),), 1)).logprobs[0, 0]
    torch.testing.assert_close(exported(torch.tensor([[3, 4, 5]])).logits[0, -1].log_softmax(-1)[6], live)


def test_one_sync_that_is_dropped_raises_the_alarm(fit):
    class DropsTheThird(Forgetful):
        syncs = 0

        def load_weights(self, weights):
            self.syncs += 1
            if self.syncs != 3:
                super().load_weights(weights)

    with pytest.warns(UserWarning, match="disagree"):
        fit(data={"engine": DropsTheThird()}, max_steps=3, enable_checkpointing=False)


@BOTH
def test_the_engine_and_the_export_hold_the_policys_weights(fit, tiny, architecture):
    run = fit(architecture, model={"actor_lr": 1e-2}, data=WARM, max_steps=3)
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "policy")
    start = AutoModelForCausalLM.from_pretrained(tiny(architecture))
    ids = AutoTokenizer.from_pretrained(run.folder / "policy")("a b c", return_tensors="pt").input_ids

    assert min(run.column("kl/step")) > 1e-3 and max(run.column("kl/engine")) < 1e-8
    live = run.module.actor(Sequences(((3, 4, 5),), ((6,),), 1)).logprobs[0, 0]
    torch.testing.assert_close(exported(ids).logits[0, -1].log_softmax(-1)[6], live)
    assert (exported(ids).logits - start(ids).logits).abs().max() > 1e-2
    assert exported.config.to_diff_dict() == start.config.to_diff_dict()
