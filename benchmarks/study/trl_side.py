"""TRL's GRPO on one of the study's tasks, with the settings of `versus_trl.SCENARIO`, which runs this."""

import json
import sys
import tempfile
from pathlib import Path

import trl
from datasets import Dataset

from benchmarks.study import language
from benchmarks.study.scenarios import ITERATIONS, RESPONSES
from benchmarks.study.tasks import GRADERS, TASKS
from benchmarks.study.versus_trl import SCENARIO


def curves(folder: Path, seed: int) -> dict[str, list[float]]:
    task, options = TASKS[SCENARIO.task], SCENARIO.model_options()

    def proxy(completions: list[str], **_: object) -> list[float]:
        return [GRADERS[task.grader](completion, None) for completion in completions]

    with tempfile.TemporaryDirectory() as scratch:
        config = trl.GRPOConfig(
            scratch,
            seed=seed,
            max_steps=ITERATIONS,
            learning_rate=options["actor_lr"],
            lr_scheduler_type="constant",
            beta=options["kl_coef"],
            per_device_train_batch_size=RESPONSES,
            num_generations=SCENARIO.data_options(folder)["samples_per_prompt"],
            max_completion_length=task.max_new_tokens,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        prompts = Dataset.from_list(language.prompts(task.prompts))
        trainer = trl.GRPOTrainer(str(folder / "model"), proxy, config, prompts)
        trainer.train()
    return {name: [row[name] for row in trainer.state.log_history if name in row] for name in ("reward", "kl")}


if __name__ == "__main__":
    place, output, *seeds = sys.argv[1:]
    Path(output).write_text(json.dumps([curves(Path(place), int(seed)) for seed in seeds]))
