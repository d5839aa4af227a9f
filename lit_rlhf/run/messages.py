"""What the terminal says at a run's start, now and then, and at its end."""

from collections.abc import Iterator
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from rich.text import Text

from lit_rlhf.conditions.metric_names import ACCURACY, LOSS, SCORE, VALIDATION, VALIDATION_LOSS
from lit_rlhf.history.responses import prompt_text
from lit_rlhf.history.run import Run
from lit_rlhf.report.diagnosis import diagnose
from lit_rlhf.report.final_weights import find_final_weights
from lit_rlhf.report.findings import Finding
from lit_rlhf.report.words import action_counts, ending, number, shortened, visible
from lit_rlhf.rollout import Rollout
from lit_rlhf.run.progress import TONES

Messages = Iterator[tuple[str, Text]]  # each with its label
_SUMMED_UP = {"score": SCORE, "validation": VALIDATION, "loss": LOSS, "val loss": VALIDATION_LOSS, "accuracy": ACCURACY}


def places(trainer: Trainer) -> Messages:
    yield "run folder", _nearby(Path(trainer.default_root_dir))
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            yield "tensorboard", _nearby(Path(logger.log_dir))
        elif isinstance(logger, WandbLogger) and (run := logger.experiment).offline:
            yield "wandb, offline", _nearby(Path(run.dir).parent)
        elif isinstance(logger, WandbLogger) and run.url:
            yield "wandb", Text(visible(run.url))


def typical_response(rollout: Rollout, room: int) -> Text:
    """The example with the middle score, in about four lines of `room` characters."""
    rows = list(rollout.examples)
    row = rows[int(rollout.scores[rows].argsort()[(len(rows) - 1) // 2])]
    sample, score = rollout.examples[row], number(float(rollout.scores[row]))
    prompt, response = (
        shortened(visible(text).replace("\n", "⏎").replace("\t", " ").strip(), lines * room)
        for text, lines in ((prompt_text(sample.prompt.content), 1), (sample.response, 3))
    )
    return Text.assemble((f"sample, scored {score}: {prompt} ▸ ", "dim"), response)


def verdict(finding: Finding) -> Text:
    return Text.assemble((finding.title, TONES[finding.tone]), f". {finding.summary}")


def summary(run: Run) -> Messages:
    diagnosis = diagnose(run)
    yield "run", Text(visible(f"{ending(run)}."))
    yield "diagnosis", verdict(diagnosis.verdict)
    for at, advice in enumerate(diagnosis.verdict.advice if diagnosis.verdict.tone == "bad" else ()):
        pieces = ((piece, "bold" if place % 2 else "") for place, piece in enumerate(advice.split("`")))
        yield "" if at else "to change", Text.assemble(*pieces)
    for label, metric in _SUMMED_UP.items():
        if len(diagnosis.kept.values(metric)) > 1:
            change = diagnosis.kept.change(metric)
            yield label, Text.assemble(f"{number(change.start)} before, ", (number(change.end), "bold"), " after")
    yield "callbacks", Text(visible("; ".join(action_counts(run.events))) or "did nothing")
    if (weights := find_final_weights(run)) and any(event.restored_step is not None for event in run.events):
        yield "", Text(f"The policy is that of iteration {weights.step}.")


def results(folder: Path, *names: str) -> Messages:
    return ((Path(name).stem, _nearby(folder / name)) for name in names if (folder / name).exists())


def _nearby(path: Path) -> Text:
    """From the working folder, if it lies there."""
    return Text(visible(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
