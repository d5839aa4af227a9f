"""Gives TRL the work of one of our configs. Other benchmarks run this, with TRL on the path."""

import json
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset, Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.rewards import digits
from lit_rlhf.plugins import load_function

FASTEST = {
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def grpo(job: dict[str, Any], rows: list[dict[str, Any]], options: dict[str, Any]) -> Any:
    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [digits(messages[0]["content"]) for messages in completions]

    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": row["question"]}] for row in rows]})
    return trl.GRPOTrainer(job["model"]["policy"], reward, _grpo_config(job, options), prompts)


def grpo_on_images(job: dict[str, Any], rows: list[dict[str, Any]], options: dict[str, Any]) -> Any:
    """With the vision tower frozen, as ours is."""
    data, name = job["data"], job["model"]["policy"]
    is_right, folder = load_function(data["rewards"]), Path(data["train_files"]).parent

    def reward(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
        return [is_right(messages[0]["content"], truth) for messages, truth in zip(completions, answer, strict=True)]

    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    for part in model.model.children():
        part.requires_grad_(part is model.get_decoder())
    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}], "image": str(folder / row["image"])}
        for row in rows
    ]
    processor = AutoProcessor.from_pretrained(name, padding_side="left", **data["processor_args"])
    prompts = Dataset.from_list(rows).cast_column("image", Image())
    return trl.GRPOTrainer(model, reward, _grpo_config(job, options), prompts, processing_class=processor)


def _grpo_config(job: dict[str, Any], options: dict[str, Any]) -> Any:
    return trl.GRPOConfig(
        max_steps=job["iterations"],
        num_generations=job["data"]["samples_per_prompt"],
        max_completion_length=job["data"]["max_new_tokens"],
        beta=job["model"]["kl_coef"],
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        **options,
    )


def ppo(job: dict[str, Any], rows: list[dict[str, Any]], options: dict[str, Any]) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    name = job["model"]["policy"]
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = Dataset.from_dict({"input_ids": tokenizer([row["question"] for row in rows]).input_ids})
    policy, reference = (AutoModelForCausalLM.from_pretrained(name, dtype="float32") for _ in range(2))
    scorer, critic = (
        AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype="float32") for _ in range(2)
    )
    config = PPOConfig(
        total_episodes=len(rows),
        response_length=job["data"]["max_new_tokens"],
        kl_coef=job["model"]["kl_coef"],
        num_ppo_epochs=1,
        num_mini_batches=1,
        num_sample_generations=0,
        local_rollout_forward_batch_size=job["data"]["prompts_per_iteration"],
        **options,
    )
    return PPOTrainer(config, tokenizer, policy, reference, scorer, prompts, critic, eval_dataset=prompts)


def supervised(job: dict[str, Any], folder: Path) -> None:
    """Packing needs flash attention, and so a GPU. Micro-batches of one row have no padding either."""
    name, clock = job["task"].upper(), Clock()
    config = getattr(trl, f"{name}Config")(
        str(folder),
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch_size"] // job["micro_batch"],
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        **FASTEST,
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(job["rows"]).read_text().splitlines()])
    getattr(trl, f"{name}Trainer")(job["model"], args=config, train_dataset=rows, callbacks=[clock]).train()
    (folder / "result.json").write_text(json.dumps({"ends": clock.ends}))


def on_policy(job: dict[str, Any], folder: Path) -> None:
    clock = Clock()
    data = job["data"]
    with Path(data["train_files"]).open() as file:
        rows = list(map(json.loads, islice(file, data["prompts_per_iteration"] * job["iterations"])))
    responses = data["prompts_per_iteration"] * data["samples_per_prompt"]
    options = {
        "output_dir": str(folder),
        "learning_rate": job["model"]["actor_lr"],
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": responses // job["micro_batch"],
        "use_cpu": job["device"] == "cpu",
        "bf16": job["precision"] == "bf16-mixed",
        **FASTEST,
    }
    build = grpo_on_images if "image" in rows[0] else {"grpo": grpo, "ppo": ppo}[job["model"]["algorithm"]]
    trainer = build(job, rows, options)
    trainer.add_callback(clock)
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    tokens = [responses * length for length in lengths or [data["max_new_tokens"]] * job["iterations"]]
    gpu = torch.cuda.max_memory_allocated() if job["device"] != "cpu" else None
    (folder / "result.json").write_text(json.dumps({"ends": clock.ends, "tokens": tokens, "gpu_bytes": gpu}))


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1], "job.json").read_text())
    (supervised if "task" in given else on_policy)(given, Path(sys.argv[1]))
