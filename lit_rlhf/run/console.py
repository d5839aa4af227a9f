"""Tells on standard error how a run is going."""

import logging
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.text import Text

from lit_rlhf.events import Event
from lit_rlhf.history.run import read_run
from lit_rlhf.lightning_internals import validation_follows
from lit_rlhf.logged import FreshMetrics
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.report.diagnosis import diagnose
from lit_rlhf.report.final_weights import RESULT_FOLDERS
from lit_rlhf.report.page import REPORT_FILE
from lit_rlhf.report.words import number, visible
from lit_rlhf.rollout import Rollout
from lit_rlhf.run.messages import places, results, summary, typical_response, verdict
from lit_rlhf.run.progress import Progress
from lit_rlhf.run.reporter import planned_iterations, warn_on_failure
from lit_rlhf.run.screen import Screen

log = logging.getLogger("lit_rlhf")

SAMPLE_EVERY = 60.0  # seconds
DIAGNOSIS_SHARE = 0.01  # of the time, at most
_EVENT_STYLES = {"adjust": "cyan", "rollback": "bold red", "stop": "bold red"}  # the rest are yellow


class Console(Callback):
    """Only rank 0 has a screen, and only during `fit`."""

    def __init__(self) -> None:
        self.screen: Screen | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.fresh, self.progress = FreshMetrics(), Progress()
        self.folder = Path(trainer.default_root_dir)
        self._sample_due = self._diagnosis_due = 0.0
        self._has_trained = False
        if stage == "fit" and trainer.is_global_zero:
            Stopwatch.latest_phase = "loading"
            self.progress.planned = trainer.max_steps if trainer.max_steps > 0 else None
            self.screen = Screen(self.progress)
            log.addFilter(self._take_event)
            if self.screen.is_terminal:
                self.screen.show(places(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.progress.begin(trainer.global_step, planned_iterations(trainer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.progress.update(self.fresh.read(trainer.callback_metrics))
        self.progress.advance(trainer.global_step)
        validates = validation_follows(trainer)
        if self.screen is None:
            return
        if not self._has_trained and not self.screen.is_terminal:  # only now, so that a mistake is a log's one line
            self.screen.show(places(trainer))
        self._has_trained = True
        if self.screen.is_terminal and isinstance(batch, Rollout) and time.monotonic() >= self._sample_due:
            self._sample_due = time.monotonic() + SAMPLE_EVERY
            self.screen.say(f"iteration {trainer.global_step}", typical_response(batch, self.screen.room))
        if not validates:
            self._end_iteration(self.screen, validated=False)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.progress.is_validating = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.progress.is_validating, self.progress.step = False, trainer.global_step
        self.progress.update(fresh := self.fresh.read(trainer.callback_metrics))
        if self.screen is None:
            return
        measure = next((name for name in ("score", "loss") if f"val/{name}" in fresh), None)
        if self.screen.is_terminal and measure:
            error = f" ± {fresh['val/score_stderr']:.2g}" if fresh.get("val/score_stderr") else ""
            figure = Text.assemble(f"validation {measure} ", (number(fresh[f"val/{measure}"]), "bold"), (error, "dim"))
            self.screen.say(f"iteration {trainer.global_step}", figure)
        self._end_iteration(self.screen, validated=measure is not None)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        Stopwatch.latest_phase = "saving"

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        Stopwatch.latest_phase = "saving"

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if screen := self._close():
            screen.line("")
            with warn_on_failure("sum the run up"):
                screen.show(summary(read_run(self.folder)))
            screen.show(results(self.folder, *RESULT_FOLDERS.values(), REPORT_FILE))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (screen := self._close()) and self._has_trained:
            screen.show(results(self.folder, REPORT_FILE))

    on_abort = on_exception

    def _close(self) -> Screen | None:
        screen, self.screen = self.screen, None
        if screen is not None:
            log.removeFilter(self._take_event)
            screen.close()
        return screen

    def _take_event(self, record: logging.LogRecord) -> bool:
        """A filter that shows the callbacks' events itself, and lets other records pass."""
        event = getattr(record, "event", None)
        if not isinstance(event, Event) or self.screen is None:
            return True
        if event.restored_step is not None:  # the verdict on the bar was of weights that are gone
            self._diagnosis_due = 0.0
        sentence = Text(visible(event.sentence))
        sentence.stylize(_EVENT_STYLES.get(event.action, "yellow"), 0, len(event.callback))
        self.screen.say(f"iteration {event.step}" if self.screen.is_terminal else f"event at {event.step}", sentence)
        return False

    def _end_iteration(self, screen: Screen, validated: bool) -> None:
        if (started := time.monotonic()) >= self._diagnosis_due:
            with warn_on_failure("diagnose the run"):
                self._diagnose(screen)
            self._diagnosis_due = started + (time.monotonic() - started) / DIAGNOSIS_SHARE
        if not screen.is_terminal:
            screen.line(self.progress.line(validated))

    def _diagnose(self, screen: Screen) -> None:
        before, now = self.progress.verdict, diagnose(read_run(self.folder)).verdict
        self.progress.verdict = now
        if now.tone == "bad" and (before is None or before.title != now.title):
            screen.say(f"{'iteration' if screen.is_terminal else 'diagnosis at'} {self.progress.step}", verdict(now))
