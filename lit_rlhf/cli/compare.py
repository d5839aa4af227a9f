"""`lit-rlhf compare MODEL_A MODEL_B --config FILE.yaml [flags of fit]`

Both models are sampled with the config's rewards and `val_` settings, and with the same seeds. It prints one JSON
object: the mean scores `a` and `b`, their `difference` (b − a), its 95% `interval`, B's `win_rate` with ties as half,
and the number of `prompts`. The interval is Student's, on each prompt's difference. Copies of a prompt count once, and
one that either model has no score on is left out. The page shows up to 500 prompts.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf.cli import printable
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.parsing import instantiate
from lit_rlhf.cli.paths import final_policy
from lit_rlhf.cli.report import page_path
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.history.responses import prompt_text
from lit_rlhf.host import ModelSource
from lit_rlhf.models.loading import load_causal_config
from lit_rlhf.parallel import ranks
from lit_rlhf.report.comparison import Answered, Comparison
from lit_rlhf.rollout import Rollout
from lit_rlhf.training.standard_error import identity


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rlhf compare",
        usage="%(prog)s MODEL_A MODEL_B --config FILE.yaml [--output FILE.html] [flags of fit]",
        description="Sample two models on a config's validation prompts, and say whether B scores better than A.",
        allow_abbrev=False,
    )
    parser.add_argument("models", nargs=2, metavar="MODEL", help="a model's name or folder, or a run folder")
    parser.add_argument("-c", "--config", action="append", default=[], help="an RL config: prompts, sampling, rewards")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write a page with the responses side by side"
    )
    return parser


def run(arguments: list[str]) -> None:
    options, flags = make_parser().parse_known_args(arguments)
    models = list(map(final_policy, options.models))
    output = options.output and page_path(options.output, "comparison.html")

    with plain_terminal():
        cli = _ComparedRun(
            "compare", [*(f"--config={file}" for file in options.config), *flags, f"--model.policy={models[0]}"]
        )
        load_causal_config(ModelSource(models[1], cli.config.model.trust_remote_code))  # before A takes its time
        a, b = map(cli.answers_of, models)
        if not cli.trainer.is_global_zero:
            return
        comparison = Comparison(a, b)
        if comparison.unpaired:
            warn(f"{comparison.unpaired} prompts are left out, as one model or both have no score on them.")
    print(json.dumps(comparison.figures()), flush=True)
    print(comparison.verdict(), file=sys.stderr)
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        comparison.write_page(output, options.models)
        print(printable(f"The responses are in {output}."), file=sys.stderr)


class _ComparedRun(ConfiguredRun):
    """Both models meet the same DataModule, and so the same seeds and rewards on one scale."""

    def before_instantiate_classes(self) -> None:
        if self.config.task != "rl":
            raise UsageError(
                f"compare takes prompts and rewards from an RL config, not from one for {self.config.task}."
            )
        if self.config.ckpt_path:
            raise UsageError("compare takes models, not ckpt_path. Write a checkpoint as one with `lit-rlhf export`.")
        model, trainer = self.config.model, self.config.trainer
        model.critic = model.lora_rank = model.lora_alpha = model.lora_targets = None
        model.teacher = None if self.config.data.rewards else model.teacher
        trainer.callbacks, trainer.logger, trainer.limit_val_batches = [], False, None

    def answers_of(self, policy: str) -> list[Answered]:
        self.config.model.policy = policy
        self.model, answers = instantiate(self.parser, self.config).model, _Answers()
        self.trainer = self.instantiate_trainer(callbacks=[answers], enable_checkpointing=False)
        self.datamodule.prepare(self.model, "validate")
        self.trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
        return answers.rows


class _Answers(Callback):
    """Rank 0 collects them."""

    def __init__(self) -> None:
        self.rows: list[Answered] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Rollout, *_: Any, **__: Any
    ) -> None:
        own = [(row, sample.response) for row, sample in zip(batch.batch.own_rows, batch.own_samples, strict=True)]
        responses = [response for _, response in sorted(pair for share in ranks.collect(own) for pair in share)]
        size, scores = len(batch) // batch.group_count, batch.scores.tolist()
        for start in range(0, len(responses), size):
            prompt, rows = batch.prompts[start], slice(start, start + size)
            text, images = prompt_text(prompt.content), [image.path for image in prompt.images]
            self.rows.append(Answered(prompt.origin, identity(prompt), text, responses[rows], scores[rows], images))
