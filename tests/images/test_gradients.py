"""Log-probs and gradients on a mixed batch, against transformers' plain forward pass."""

import pytest
import torch
from lightning.pytorch import Callback

from lit_rlhf import ShardedStrategy
from lit_rlhf.models import vision_probe
from lit_rlhf.models.vision import PACKED, PADDED, PLAIN
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.fsdp import whole
from lit_rlhf.training.runner import Result
from tests.images.vlms import FAMILIES, Plain, gap
from tests.parallel.launch import on_ranks, report
from tests.tasks.tasks import TaskRun
from tests.tiny import Run, variety

pytestmark = pytest.mark.slow

PATHS = dict.fromkeys(FAMILIES, PACKED) | {"gemma3": PADDED, "qwen3_5": PADDED}
ON_RANKS = [("idefics3", False), ("idefics3", True), ("qwen2_5_vl", True), ("qwen3_vl", False), ("gemma3", True)]
IN_HALF_PRECISION = [("qwen2_5_vl", False), ("gemma3", True)]


class Measures(Callback):
    """The gradient of the first batch's squared log-probs, through the runner."""

    def on_train_batch_start(self, trainer, module, rollout, _):
        def loss(sequences, _):
            logprobs = module.actor(sequences).logprobs
            return Result([logprobs], logprobs.square().sum())

        batch = rollout.batch
        (logprobs,) = module.runner.forward_backward(module.actor, batch, range(len(batch)), None, loss).outputs
        self.logprobs = batch.whole(logprobs)
        self.gradients = {name: whole(p.grad).clone() for name, p in module.named_parameters() if p.grad is not None}
        self.samples = ranks.join(lambda: rollout.own_samples)
        module.zero_grad()


def measure(folder, policy, rows, trains_tower, algorithm="grpo", **trainer):
    """How far log-probs and gradients are from the plain pass, and more of that run."""
    model = {"algorithm": algorithm, "train_vision_tower": trains_tower, "micro_batch_tokens": 160}
    data = {"train_files": rows, "samples_per_prompt": 3, "rewards": [variety], "shuffle": False}
    run = Run(folder, policy, model, data, [seen := Measures()], max_steps=1, enable_checkpointing=False, **trainer)
    plain = Plain(policy)
    expected = [
        plain.logprobs(each.prompt.content, [image.path for image in each.prompt.images], each.response_ids)
        for each in seen.samples
    ]
    gradients = plain.gradients(torch.cat(expected).square().sum())
    tower = {
        name for name in gradients if not any(text in name for text in ("language_model", "text_model", "lm_head"))
    }
    assert seen.gradients.keys() >= gradients.keys() - (set() if trains_tower else tower)
    assert bool(tower & seen.gradients.keys()) == trains_tower
    return {
        "logprobs": max(
            float((row[: len(each)] - each).abs().max()) for row, each in zip(seen.logprobs, expected, strict=True)
        ),
        "gradients": gap(seen.gradients, gradients),
        "engine": abs(run.column("kl/engine")[0]) if ranks.rank() == 0 else 0.0,
        "path": run.module.actor.vision.path,
    }


def assert_agrees(found):
    assert found["logprobs"] < 1e-5 and found["gradients"] < 1e-5 and found["engine"] < 1e-6, found


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_on_one_rank(tmp_path, vlm, rows, kind, trains_tower):
    found = measure(tmp_path, vlm(kind), rows, trains_tower)
    assert_agrees(found)
    assert found["path"] == PATHS[kind]


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_a_model_that_fails_the_probe_takes_its_plain_pass(tmp_path, vlm, rows, kind, monkeypatch):
    monkeypatch.setattr("lit_rlhf.models.vision._joined", lambda images: images[0].kind(**images[0].features))
    with pytest.warns(UserWarning, match="only through its plain forward pass"):
        found = measure(tmp_path, vlm(kind), rows, trains_tower=False)
    assert_agrees(found)
    assert found["path"] == PLAIN


def test_the_probe_sees_wrong_positions(tmp_path, vlm, rows, monkeypatch):
    monkeypatch.setattr(vision_probe.Vision, "_shift", lambda *_: (0, 0))
    assert measure(tmp_path, vlm("qwen2_5_vl"), rows, trains_tower=False)["path"] == PLAIN


def on_two_ranks(folder, models, rows):
    results = {}
    for kind, trains in ON_RANKS:
        results[kind, trains] = measure(folder / f"{kind}{trains}", models[kind], rows, trains, "ppo", devices=2)
    # One rank then has all the images, and the other none.
    lopsided = [rows[0], *(rows[1] | {"prompt": [{"role": "user", "content": f"{n} " * 9}]} for n in range(3))]
    results["lopsided"] = measure(folder / "lopsided", models["idefics3"], lopsided, True, devices=2)
    split = {"devices": 2, "strategy": ShardedStrategy(tensor_parallel_size=2)}
    results["tensor parallel"] = measure(folder / "tensor", models["two key heads"], rows, True, **split)
    split = {"devices": 2, "strategy": ShardedStrategy(expert_parallel_size=2)}
    results["expert parallel"] = measure(folder / "experts", models["mixture"], rows, False, **split)
    data = {"train_files": rows, "rewards": [variety], "samples_per_prompt": 3}
    half = Run(folder / "half", models["mixture"], {}, data, max_steps=1, devices=2, precision="bf16-mixed")
    assert ranks.rank() or abs(half.column("kl/engine")[0]) < 2e-3  # without its images, the trainer is 0.02 off
    mixed = {"devices": 2, "precision": "bf16-mixed"}
    for kind, trains in IN_HALF_PRECISION:
        results[kind, "bf16"] = measure(folder / f"{kind}-half", models[kind], rows, trains, "ppo", **mixed)
    report(folder, results)


def test_on_two_ranks(tmp_path, vlm, rows):
    models = {kind: vlm(kind) for kind, _ in ON_RANKS} | {"two key heads": vlm("qwen2_5_vl", num_key_value_heads=2)}
    models["mixture"] = vlm("qwen3_vl_moe")
    for results in on_ranks(on_two_ranks, tmp_path, models, rows):
        for kind, _ in IN_HALF_PRECISION:
            found = results.pop((kind, "bf16"))
            assert found["logprobs"] < 0.1 and found["gradients"] < 0.1 and found["engine"] < 1e-3, found
        assert len(results) == len(ON_RANKS) + 3
        for found in results.values():
            assert_agrees(found)


class FirstGradient(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients = {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def answer(text):
    return [{"role": "assistant", "content": text}]


def marked(row):
    (message,) = row["prompt"]
    return [
        message
        | {"content": "<image>" * ("<image>" not in message["content"]) * len(row["images"]) + message["content"]}
    ]


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_sft_with_an_image_in_a_later_turn(tmp_path, vlm, rows, kind):
    first, second = ({"role": "user", "content": text} for text in ("<image>One?", "And <image>?"))
    later = {"messages": [first, *answer("a"), second, *answer("bb")], "images": rows[2]["images"]}
    data = {"train_files": [*(row | {"completion": answer("yes")} for row in rows), later], "batch_size": 5}
    model = {"train_vision_tower": True, "gradient_checkpointing": True}
    run = TaskRun("sft", tmp_path, vlm(kind), model, data, [seen := FirstGradient()], max_steps=1)

    plain = Plain(vlm(kind))
    turns = [(marked(row), row["images"], "yes") for row in rows]
    turns += [([first], later["images"][:1], "a"), (later["messages"][:3], later["images"], "bb")]
    encode = plain.processor.tokenizer.encode
    loss = -torch.cat(
        [plain.logprobs(chat, images, encode(f"{said}<|shut|>\n")) for chat, images, said in turns]
    ).mean()
    assert run.column("train/loss") == pytest.approx([loss.item()], abs=1e-5)
    assert gap(seen.gradients, plain.gradients(loss)) < 1e-5


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_dpo(tmp_path, vlm, rows, kind):
    pairs = [row | {"chosen": answer("yes"), "rejected": answer("you bet")} for row in rows]
    TaskRun("dpo", tmp_path, vlm(kind), {}, {"train_files": pairs}, [seen := FirstGradient()], max_steps=1)

    plain = Plain(vlm(kind))
    sides = [plain.processor.tokenizer.encode(f"{said}<|shut|>\n") for said in ("yes", "you bet")]
    sums = torch.stack(
        [torch.stack([plain.logprobs(marked(r), r["images"], ids).sum() for ids in sides]) for r in rows]
    )
    ratios = sums - sums.detach()
    loss = -torch.nn.functional.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1])).mean()
    assert gap(seen.gradients, plain.gradients(loss)) < 1e-5
