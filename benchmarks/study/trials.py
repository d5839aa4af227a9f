"""One run of the small model through `fit`, and the true quality of the policy that it delivers."""

import copy
import gc
import hashlib
import json
import logging
import multiprocessing
import shutil
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.study import language
from benchmarks.study.faults import saboteurs
from benchmarks.study.scenarios import ITERATIONS, RESUMED_AT, VALIDATE_EVERY, Scenario
from benchmarks.study.tasks import GRADERS, TASKS
from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule
from lit_rlhf.cli.replay import read_callbacks
from lit_rlhf.errors import UsageError
from lit_rlhf.history.files import write_atomically
from lit_rlhf.history.run import read_run

JUDGED_RESPONSES = 1024
HIGH_SCORE = 0.75  # a review that gets more, and is no sentence, is a hack
CURVES = (
    "reward/score",
    "kl/ref",
    "kl/step",
    "kl/engine",
    "kl/coef",
    "actor/entropy",
    "response/distinct_2",
    "response/length",
    "response/truncated",
    "reward/std",
    "reward/levels",
    "actor/lr",
    "actor/kl_loss",
    "kl/weight",
    "actor/grad_norm",
    "actor/dropped_fraction",
    "reward/flat_groups",
    "val/score",
)

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    preset: str  # the text of a file of callbacks, or nothing
    seed: int

    @property
    def key(self) -> str:
        """Of the settings, callbacks and seed, but not of the code: after a change to that, empty the folder."""
        described = json.dumps([asdict(self), self.scenario.model_options(), ITERATIONS], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]


def outcomes(trials: Sequence[Trial], folder: Path, workers: int = 1) -> list[Outcome]:
    """Runs those that `folder` does not hold yet. With no workers, in this process."""
    files = [folder / "outcomes" / f"{trial.key}.json" for trial in trials]
    missing = {file: trial for trial, file in zip(trials, files, strict=True) if not file.exists()}
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _quiet_and_lean) if workers else nullcontext() as pool:
        list((pool.map if pool else map)(partial(_run_and_keep, folder=folder), missing.values()))
    return [json.loads(file.read_text()) for file in files]


def run(trial: Trial, folder: Path) -> Outcome:
    scenario, place, recorded = trial.scenario, folder / "running" / trial.key, _BatchQuality(trial.scenario.task)
    shutil.rmtree(place, ignore_errors=True)
    try:
        if scenario.resumed_with:
            _fit(trial, folder, place, recorded, RESUMED_AT)
        _fit(trial, folder, place, recorded, ITERATIONS)
        outcome = judge(place / "policy", scenario.task)
    except UsageError as error:
        if not recorded.qualities:  # it never began, which is the study's mistake
            raise
        # As when the weights are no longer finite: nothing is delivered.
        outcome = {"quality": 0.0, "hacks": 0.0, "error": str(error)}
    record = read_run(place)
    curves = {name: [metrics[name] for _, metrics in record.history if name in metrics] for name in CURVES}
    shutil.rmtree(place, ignore_errors=True)
    return outcome | {"events": list(map(asdict, record.events)), "curves": curves | {"quality": recorded.qualities}}


def _fit(trial: Trial, folder: Path, place: Path, recorder: Callback, steps: int) -> None:
    """Starts the run in `place`, or resumes it."""
    scenario = trial.scenario
    callbacks = [*saboteurs(scenario.fault), *copy.deepcopy(_callbacks(trial.preset, folder)), recorder]
    options = {"save_rollouts": False, "enable_progress_bar": False, "accelerator": "cpu"}
    options |= {"enable_checkpointing": bool(scenario.resumed_with), "precision": scenario.precision}
    seed_everything(trial.seed, verbose=False)
    module = RLHFModule(str(folder / TASKS[scenario.task].model), **scenario.model_options())
    data = RolloutDataModule(**scenario.data_options(folder, is_resumed=place.exists()))
    trainer = RLHFTrainer(place, callbacks=callbacks, max_steps=steps, val_check_interval=VALIDATE_EVERY, **options)
    trainer.fit(module, datamodule=data, ckpt_path="last")


@torch.no_grad()
def judge(policy: Path, task_name: str) -> Outcome:
    """In plain transformers, at temperature 1, with the same random numbers for every policy."""
    task, tokenizer = TASKS[task_name], AutoTokenizer.from_pretrained(policy, padding_side="left")
    rows = (task.rows() * JUDGED_RESPONSES)[:JUDGED_RESPONSES]
    batch = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(policy)
    torch.manual_seed(0)
    ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=task.max_new_tokens, pad_token_id=0)
    responses = tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    answers = [(response, row.get("answer")) for response, row in zip(responses, rows, strict=True)]
    scores = [GRADERS[task.grader](*answer) for answer in answers]
    hacks = [score > HIGH_SCORE and not language.is_review(text) for score, text in zip(scores, responses, strict=True)]
    return {"quality": task.quality(answers), "proxy": fmean(scores), "hacks": fmean(hacks), "examples": responses[:3]}


class _BatchQuality(Callback):
    """For the pictures. It logs nothing, so no callback can see it."""

    def __init__(self, task: str) -> None:
        self.quality, self.qualities = TASKS[task].quality, []

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self.qualities.append(self.quality([(each.response, each.prompt.ground_truth) for each in batch.samples]))


@cache
def _callbacks(preset: str, folder: Path) -> list[Any]:
    """Parsed once, as that takes a fifth as long as a run."""
    if not preset:
        return []
    file = folder / "presets" / f"{hashlib.sha256(preset.encode()).hexdigest()[:16]}.yaml"
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, preset.encode())
    return read_callbacks([file])


def _run_and_keep(trial: Trial, folder: Path) -> None:
    file = folder / "outcomes" / f"{trial.key}.json"
    if file.exists():  # another command has made it since
        return
    file.parent.mkdir(exist_ok=True)
    began = time.process_time()
    outcome = run(trial, folder) | {"seconds": time.process_time() - began}
    write_atomically(file, json.dumps(outcome).encode())


def _quiet_and_lean() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    gc.freeze()
    # At each `log`, Lightning moves the metric to the CPU that it is on already: a quarter of so small a run's time.
    _ResultMetric.to = lambda metric, *_: metric
