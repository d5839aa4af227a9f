"""Writes a run's config, metrics and responses as it goes."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf.events import EVENTS_FILE
from lit_rlhf.history.config import CONFIG_FILE
from lit_rlhf.history.files import back_up, remove_partial_files, write_atomically
from lit_rlhf.history.reading import METRICS_FILE
from lit_rlhf.history.responses import WEIGHTS_KEY
from lit_rlhf.logged import FreshMetrics
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.storage import write_on_rank_zero
from lit_rlhf.rollout import Rollout, response_rows
from lit_rlhf.run.damaged_records import drop_records_after
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.run.table import MetricsTable
from lit_rlhf.tasks import task_of

RESPONSES_IN_A_LOT = 1024


class Recorder(Callback):
    """Rank 0 writes, and nothing is written outside `fit`."""

    def __init__(self, folder: RunFolder, config: str | None, save_rollouts: bool) -> None:
        self.folder, self.config, self.save_rollouts = folder, config, save_rollouts
        self.fresh = FreshMetrics()
        self.table: MetricsTable | None = None
        self._validated: list[bytes] = []  # this validation's responses so far

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder.path = ranks.on_rank_zero(lambda: self.folder.path)
        self.table = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(trainer, lambda _: None)  # opens the folder, before any callback has an event to add

    on_sanity_check_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._write_responses(trainer, "rollouts", self._lines(trainer, batch))
        self._write_metrics(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = []

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._validated += self._lines(trainer, batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_responses(trainer, "validation", self._validated)
        self._write_metrics(trainer)

    def _lines(self, trainer: Trainer, rollout: Any) -> list[bytes]:
        """On rank 0, those of all ranks. They travel in lots, as a collective makes several copies of its load."""
        if not (self.save_rollouts and trainer.state.fn == "fit" and isinstance(rollout, Rollout)):
            return []
        held = dict(zip(rollout.batch.own_rows, rollout.own_samples, strict=True))
        rows, weights = response_rows(rollout, held, trainer.global_step), _weights(rollout)
        own = [json.dumps(row | weights, default=str).encode() + b"\n" for row in rows]
        numbered, lines = list(zip(held, own, strict=True)), dict[int, bytes]()
        for lot in range(lots := math.ceil(len(rollout) / RESPONSES_IN_A_LOT)):
            lines.update(pair for share in ranks.collect(numbered[lot::lots]) for pair in share)
        return [lines[row] for row in sorted(lines)]

    def _write_metrics(self, trainer: Trainer) -> None:
        metrics = self.fresh.read(trainer.callback_metrics)
        self._write(trainer, lambda table: table.write(trainer.global_step, metrics))

    def _write_responses(self, trainer: Trainer, kind: str, lines: list[bytes]) -> None:
        def write(_: MetricsTable) -> None:
            path = self.folder.path / kind / f"step_{trainer.global_step:06d}.jsonl"
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, *lines)

        if self.save_rollouts and task_of(trainer.lightning_module) == "rl":
            self._write(trainer, write)

    def _write(self, trainer: Trainer, write: Callable[[MetricsTable], None]) -> None:
        def open_and_write() -> None:
            self.table = self.table or self._open(trainer.global_step if trainer.ckpt_path else -1)
            write(self.table)

        if trainer.state.fn == "fit":
            write_on_rank_zero(open_and_write, self.folder.path)

    def _open(self, resumed_at: int) -> MetricsTable:
        """Drop what was written after the checkpoint, which this run is about to do again."""
        path = self.folder.path
        for folder in (path, path / "rollouts", path / "validation"):
            remove_partial_files(folder)
        if self.config is not None:
            file, config = path / CONFIG_FILE, self.config.encode()
            if file.exists() and file.read_bytes() != config:  # it tells how the iterations so far were made
                back_up(file)
            write_atomically(file, config)
        drop_records_after(path / EVENTS_FILE, resumed_at)
        for file in [*path.glob("rollouts/step_*.jsonl"), *path.glob("validation/step_*.jsonl")]:
            if _step_of(file) > resumed_at:
                file.unlink()
        return MetricsTable(path / METRICS_FILE, keep_until=resumed_at)


def _weights(rollout: Rollout) -> dict[str, dict[str, float]]:
    """With each response, as a callback may change them. None where the score is simply its one part."""
    weights = {name: rollout.part_weights.get(name, 0.0) for name in rollout.parts}
    return {WEIGHTS_KEY: weights} if rollout.part_weights and list(weights.values()) != [1] else {}


def _step_of(file: Path) -> float:
    number = file.stem.removeprefix("step_")
    return int(number) if number.isdecimal() else -math.inf
