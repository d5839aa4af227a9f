"""TRL's GRPO on the study's small model, logging as a user's run would: MODEL OUTPUT_DIR RATE STEPS SEED [PAUSE]"""

import sys
import time

import trl
from datasets import Dataset

from benchmarks.study import language
from benchmarks.study.tasks import taste


def train(model: str, output: str, rate: float, steps: int, seed: int, pause: float) -> None:
    def review(completions: list[str], **_: object) -> list[float]:
        time.sleep(pause)  # this model's steps are so quick that a run could end between two looks at its log
        return [taste(completion, None) for completion in completions]

    config = trl.GRPOConfig(
        output,
        seed=seed,
        max_steps=steps,
        learning_rate=rate,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=steps // 2,
        beta=0.01,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=12,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_steps=1,  # the state file is written only with a checkpoint
        save_only_model=True,
        report_to="tensorboard",
    )
    trl.GRPOTrainer(model, review, config, Dataset.from_list(language.prompts("reviews"))).train()


if __name__ == "__main__":
    model, output, rate, steps, seed, pause = sys.argv[1:]
    train(model, output, float(rate), int(steps), int(seed), float(pause))
