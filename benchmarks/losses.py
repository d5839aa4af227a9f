"""The losses of SFT, the reward model and DPO, and their gradients, against TRL's: python -m benchmarks.losses

Both sides get the same rows and the same model: a small random Llama under SmolLM2's tokenizer and chat template.
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import lit_rlhf
from benchmarks.runs import TRL_VERSIONS, install_trl
from lit_rlhf.tasks import TASKS

FAMILY, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-5
MOVED = 1.02  # the policy's weights against the reference's, or DPO's log-ratios would all be 0
PAIRS = [
    ("What colour is the sky?", " It is blue on a clear day.", " Green."),
    ("Name a prime.", " Seven.", " Nine is one, as it is odd and has no factor."),
    ("Say hello in French, and then in German.", " Bonjour, and guten Tag.", " Hola."),
]
# The task, our options, and TRL's.
CASES: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("sft", {}, {}),
    ("reward", {}, {}),
    ("reward", {"margin": 0.5, "centring_coef": 0.1}, {"center_rewards_coefficient": 0.1}),
    ("dpo", {}, {}),
    ("dpo", {"loss_type": "ipo", "beta": 0.5}, {"loss_type": ["ipo"], "beta": 0.5}),
    ("dpo", {"loss_type": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
    ("dpo", {"sft_coef": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}),
    # TRL's sigmoid loss has no smoothing, but it is this blend of its plain loss and its robust one.
    (
        "dpo",
        {"label_smoothing": 0.1},
        {"loss_type": ["sigmoid", "robust"], "label_smoothing": 0.25, "loss_weights": [1.2, -0.2]},
    ),
]
Outcome = tuple[float, dict[str, Tensor]]


def rows_for(task: str, is_chat: bool) -> list[dict[str, Any]]:
    def said(role: str, text: str) -> Any:
        return [{"role": role, "content": text.strip()}] if is_chat else text

    names = ("completion",) if task == "sft" else ("chosen", "rejected")
    return [
        {"prompt": said("user", prompt)}
        | {name: said("assistant", side) for name, side in zip(names, sides, strict=False)}
        for prompt, *sides in PAIRS
    ]


@torch.no_grad()
def move(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.mul_(MOVED)


def gradient(model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


class FirstStep(Callback):
    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        move(module)

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        self.outcome = float(trainer.callback_metrics["train/loss"]), gradient(module.trained_network.lm)


def ours(task: str, folder: str, rows: list[dict[str, Any]], options: dict[str, Any]) -> Outcome:
    module, data = (getattr(lit_rlhf, name) for name in TASKS[task])
    trainer = Trainer(
        max_steps=1,
        callbacks=(step := FirstStep()),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module(folder, **options), datamodule=data(rows))
    return step.outcome


def theirs(task: str, folder: str, rows: list[dict[str, Any]], options: dict[str, Any]) -> Outcome:
    import trl

    name = {"sft": "SFT", "reward": "Reward", "dpo": "DPO"}[task]
    kind = AutoModelForSequenceClassification if task == "reward" else AutoModelForCausalLM
    move(model := kind.from_pretrained(folder))
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(trl, f"{name}Config")(f"{folder}-trl", per_device_train_batch_size=len(rows), **usual, **options)
    more = {"ref_model": kind.from_pretrained(folder)} if task == "dpo" else {}
    trainer = getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=datasets.Dataset.from_list(rows), **more)
    loss = trainer.compute_loss(model.train(), next(iter(trainer.get_train_dataloader())))
    loss.backward()
    return loss.item(), gradient(model)


def build(folder: Path, task: str) -> str:
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 6}
    config = AutoConfig.from_pretrained(FAMILY, num_labels=1, head_dim=16, dtype="float32", **sizes)
    torch.manual_seed(0)
    kind = AutoModelForSequenceClassification if task == "reward" else AutoModelForCausalLM
    kind.from_config(config).save_pretrained(folder / task)
    AutoTokenizer.from_pretrained(FAMILY).save_pretrained(folder / task)
    return str(folder / task)


if __name__ == "__main__":
    sys.path.append(str(install_trl(TRL_VERSIONS["grpo"])))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folders = {task: build(Path(scratch), task) for task in ("sft", "reward", "dpo")}
        for task, our_options, their_options in CASES:
            for is_chat in (False, True):
                rows = rows_for(task, is_chat)
                loss, ours_by_name = ours(task, folders[task], rows, our_options)
                rows = [row | {"margin": margin} for row in rows] if (margin := our_options.get("margin")) else rows
                expected, by_name = theirs(task, folders[task], rows, their_options)
                gap = torch.cat([(ours_by_name[name] - each).flatten() for name, each in by_name.items()]).norm()
                gaps = abs(loss / expected - 1), float(gap / torch.nn.utils.get_total_norm(by_name.values()))
                worst = max(worst, *gaps)
                print(f"{task} on {'chats' if is_chat else 'text'} {our_options}:", end=" ")
                print(f"loss {loss:.6f}, off by {gaps[0]:.1e}; gradient off by {gaps[1]:.1e} of its norm")
    sys.exit(worst > TOLERANCE)
