"""Each task's loss and gradient, against transformers' plain pass. `benchmarks.losses` holds them against TRL."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lit_rlhf.parallel.fsdp import whole
from tests.parallel.launch import on_ranks, report
from tests.tasks.tasks import SUPERVISED, TaskRun, rows
from tests.tiny import EOS, CrashAt, CrashError, read_metrics

pytestmark = pytest.mark.slow

MOVED = 1.2


class FirstGradient(Callback):
    """After moving the model off its reference, where DPO's losses are all alike."""

    gradient = None

    @torch.no_grad()
    def on_train_start(self, trainer, module):
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                parameter.add_(0.05) if ".lora_B." in name else parameter.mul_(MOVED)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = module.trained_network.lm.named_parameters()
        self.gradient = self.gradient or {name: whole(p.grad).clone() for name, p in named if p.grad is not None}


def moved(kind, folder):
    model = kind.from_pretrained(folder).eval()
    for parameter in model.parameters():
        parameter.data *= MOVED
    return model


def logprobs(model, tokenizer, prompt, response):
    ids, start = torch.tensor([[*tokenizer.encode(prompt + response), EOS]]), len(tokenizer.encode(prompt))
    return model(ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[start - 1 :, 0]


def require_same(train, task, policy, model, loss, data=(), **options):
    seen = FirstGradient()
    run = train(task, policy, model=options, data={"batch_size": 8} | dict(data), callbacks=[seen], max_steps=1)
    loss.backward()
    assert run.column("train/loss") == pytest.approx([loss.item()], rel=1e-5)
    torch.testing.assert_close(
        seen.gradient, {name: p.grad for name, p in model.named_parameters()}, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("tokens", [None, 8])
def test_sft(train, tiny, tokens):
    model, tokenizer = moved(AutoModelForCausalLM, tiny("llama")), AutoTokenizer.from_pretrained(tiny("llama"))
    loss = -torch.cat([logprobs(model, tokenizer, *row.values()) for row in rows("sft")]).mean()
    require_same(train, "sft", tiny("llama"), model, loss, micro_batch_tokens=tokens)


@pytest.mark.parametrize(("margin", "centring", "tokens"), [(0, 0, None), (0.5, 0.1, 8)])
def test_reward_model(train, scorer, margin, centring, tokens):
    model, tokenizer = moved(AutoModelForSequenceClassification, scorer), AutoTokenizer.from_pretrained(scorer)
    model.config.pad_token_id = tokenizer.pad_token_id
    pairs = [row | {"margin": margin * at} for at, row in enumerate(rows("reward"))]
    chosen, rejected = (
        model(
            **tokenizer([f"{row['prompt']}{row[side]} </s>" for row in pairs], padding=True, return_tensors="pt")
        ).logits[:, 0]
        for side in ("chosen", "rejected")
    )
    loss = (-logsigmoid(chosen - rejected - margin * torch.arange(1, 9)) + centring * (chosen + rejected) ** 2).mean()
    options = {"margin": margin, "centring_coef": centring, "micro_batch_tokens": tokens}
    require_same(train, "reward", scorer, model, loss, {"train_files": pairs}, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.2, "micro_batch_tokens": 8},
        {"loss_type": "robust", "label_smoothing": 0.2},
        {"loss_type": "ipo", "beta": 0.5},
        {"sft_coef": 0.7, "micro_batch_tokens": 8},
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.filterwarnings("ignore:.*cannot be packed")
def test_dpo(train, tiny, options, architecture):
    policy = tiny(architecture)
    model, tokenizer = moved(AutoModelForCausalLM, policy), AutoTokenizer.from_pretrained(policy)
    reference = AutoModelForCausalLM.from_pretrained(policy).requires_grad_(False)
    now, before = (
        [
            [logprobs(each, tokenizer, row["prompt"], row[side]) for row in rows("dpo")]
            for side in ("chosen", "rejected")
        ]
        for each in (model, reference)
    )
    kind, beta, flipped = (
        options.get(*default) for default in (("loss_type", None), ("beta", 0.1), ("label_smoothing", 0))
    )
    reduce = torch.mean if kind == "ipo" else torch.sum
    chosen, rejected = (
        torch.stack([reduce(a - b) for a, b in zip(*side, strict=True)]) for side in zip(now, before, strict=True)
    )
    right, wrong = -logsigmoid(beta * (chosen - rejected)), -logsigmoid(beta * (rejected - chosen))
    losses = {
        None: (1 - flipped) * right + flipped * wrong,
        "robust": ((1 - flipped) * right - flipped * wrong) / (1 - 2 * flipped),
        "ipo": (chosen - rejected - 0.5 / beta) ** 2,
    }
    loss = losses[kind].mean() - options.get("sft_coef", 0) * torch.cat(now[0]).mean()
    require_same(train, "dpo", policy, model, loss, **options)


@pytest.mark.parametrize("task", ["reward", "dpo"])
def test_a_pairs_prompt_is_computed_once(train, task):
    widths = []

    class Count(Callback):
        def on_train_start(self, trainer, module):
            module.trained_network.lm.get_input_embeddings().register_forward_hook(
                lambda _, ids, __: widths.append(ids[0].numel())
            )

    pair = {"prompt": "e " * 20, "chosen": "a b", "rejected": "j k l"}
    train(task, data={"train_files": [pair]}, callbacks=[Count()], max_steps=1)
    assert widths == [20 + 2 + 3]


def gradients(folder, policy, scorer, devices):
    found = {}
    for task in SUPERVISED:
        for lora in (None, 2):
            seen, source = FirstGradient(), scorer if task == "reward" else policy
            data = {"train_files": rows(task, 7), "val_files": rows(task, 5, seed=1), "batch_size": 6}
            model = {"lora_rank": lora, "micro_batch_tokens": 16}
            run = TaskRun(task, folder / f"{task}{lora}{devices}", source, model, data, [seen], devices=devices)
            found[task, lora] = seen.gradient, run.column("train/loss"), run.column("val/loss")
    TaskRun("reward", folder / f"new_head{devices}", policy, devices=devices)
    return found


def on_two(folder, policy, scorer):
    report(folder, gradients(folder, policy, scorer, 2))


def test_two_ranks_give_one_ranks_gradient_also_where_a_batch_leaves_one_idle(tmp_path, tiny, scorer):
    two, _ = on_ranks(on_two, tmp_path, tiny("llama"), scorer)
    torch.testing.assert_close(two, gradients(tmp_path, tiny("llama"), scorer, 1), atol=2e-5, rtol=1e-4)
    load = AutoModelForSequenceClassification.from_pretrained
    heads = [load(tmp_path / f"new_head{devices}/reward_model").score.weight for devices in (1, 2)]
    torch.testing.assert_close(*heads, atol=1e-5, rtol=0)


@pytest.mark.parametrize("task", SUPERVISED)
def test_a_run_that_died_resumes_exactly(train, task, tmp_path):
    options = {"max_steps": 7, "checkpoint_every": 2, "val_check_interval": 3, "model": {"lr_schedule": "linear"}}
    options["data"] = {"train_files": rows(task, 10), "val_files": rows(task, 3, seed=1)}
    straight = train(task, **options)
    with pytest.raises(CrashError):
        train(task, folder=tmp_path / "cut", callbacks=[CrashAt(6)], **options)
    resumed = train(task, folder=tmp_path / "cut", ckpt_path="last", **options)

    assert read_metrics(resumed.folder, without_times=True) == read_metrics(straight.folder, without_times=True)
    torch.testing.assert_close(resumed.weights(), straight.weights(), atol=0, rtol=0)
