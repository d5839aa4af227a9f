"""Lightning's Trainer, set up for RLHF."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ProgressBar

from lit_rlhf.data.datamodules import SupervisedDataModule
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.history.config import without_secrets
from lit_rlhf.host import PolicyHost, SupervisedHost
from lit_rlhf.parallel.launch import check_launch
from lit_rlhf.parallel.strategies import strategy_options
from lit_rlhf.run.console import Console
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.run.interrupted_iteration import InterruptedIteration
from lit_rlhf.run.loggers import LoggingTrainer
from lit_rlhf.run.recorder import Recorder
from lit_rlhf.run.reporter import Reporter
from lit_rlhf.run.resource_monitor import ResourceMonitor
from lit_rlhf.run.saving import Checkpoints, PolicyExport
from lit_rlhf.run.tracking import Tracking

DEFAULTS: dict[str, Any] = {
    "logger": None,  # none; a preset could not add to `false`
    "enable_autolog_hparams": False,  # Tracking logs the whole config
    "log_every_n_steps": 1,
    "enable_model_summary": False,
    "inference_mode": False,  # FSDP2 cannot gather under it
    "num_sanity_val_steps": -1,  # all of it: the score before training
    "check_val_every_n_epoch": None,
    "val_check_interval": 20,
}
_REPLACED_OPTIONS = {
    "gradient_clip_val": (None, "model.max_grad_norm"),
    "accumulate_grad_batches": (1, "model.micro_batch_tokens"),
}


class RLHFTrainer(LoggingTrainer):
    """A Trainer that keeps a run folder, and shards with FSDP2 when there is more than one process.

    Args:
        default_root_dir: The run folder itself. By default, a new one under `runs/`.
        checkpoint_every: Iterations between checkpoints. The last iteration always gets one.
        keep_checkpoints: How many of the newest checkpoints stay on disk.
        save_rollouts: Whether to write every response to the run folder.
        lift_remedies: On a resume, undo what callbacks had done to the learning rate, the penalty and the rewards.
        config: The text of the run folder's `config.yaml`.
        options: Those of Lightning's Trainer. A step is an iteration.
    """

    def __init__(
        self,
        default_root_dir: str | Path | None = None,
        *,
        checkpoint_every: int = 50,
        keep_checkpoints: int = 2,
        save_rollouts: bool = True,
        lift_remedies: bool = False,
        config: str | None = None,
        **options: Any,
    ) -> None:
        options = _resolved(DEFAULTS | options)
        self.lift_remedies = lift_remedies
        self.run_folder = folder = RunFolder(default_root_dir)
        given = options.pop("callbacks", None) or []
        callbacks = [given] if isinstance(given, Callback) else list(given)
        config = config and without_secrets(config)
        recorder = Recorder(folder, config, save_rollouts)
        callbacks += [
            InterruptedIteration(recorder),
            recorder,
            PolicyExport(folder),
            Tracking(config),
            Reporter(folder),
        ]
        callbacks.append(ResourceMonitor(folder))
        has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if options.pop("enable_progress_bar", None) is not False and not has_own_bar:
            callbacks.append(Console())
        if options.get("enable_checkpointing") is not False:
            callbacks.append(Checkpoints(folder, checkpoint_every, keep_checkpoints))
        super().__init__(callbacks=callbacks, enable_progress_bar=has_own_bar, **options)

    @property
    def default_root_dir(self) -> str:
        return str(self.run_folder.path)

    def fit(self, model: LightningModule, *args: Any, ckpt_path: str | Path | None = None, **kwargs: Any) -> None:  # type: ignore[override]
        """As Lightning's. `ckpt_path="last"` resumes the run in the run folder, or starts it."""
        check_launch(self)
        checkpoint = self.run_folder.choose_start(ckpt_path)
        claim = self.run_folder.claim(checkpoint, resuming=ckpt_path == "last")
        with claim if self.is_global_zero else nullcontext():
            # Before other ranks are launched, so that a mistake is reported once and at once.
            for data in (*args, *kwargs.values()):
                if isinstance(data, RolloutDataModule | SupervisedDataModule) and isinstance(
                    model, PolicyHost | SupervisedHost
                ):
                    data.prepare(model)
            super().fit(model, *args, ckpt_path=checkpoint, **kwargs)  # type: ignore[misc]

    def validate(self, *args: Any, ckpt_path: str | Path | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """As Lightning's. `ckpt_path` may be `last` or `best`, of the run folder."""
        return super().validate(*args, ckpt_path=self._to_evaluate(ckpt_path), **kwargs)  # type: ignore[misc]

    def test(self, *args: Any, ckpt_path: str | Path | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Likewise."""
        return super().test(*args, ckpt_path=self._to_evaluate(ckpt_path), **kwargs)  # type: ignore[misc]

    def predict(self, *args: Any, ckpt_path: str | Path | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """Likewise."""
        return super().predict(*args, ckpt_path=self._to_evaluate(ckpt_path), **kwargs)  # type: ignore[misc]

    def _to_evaluate(self, ckpt_path: str | Path | None) -> Path | None:
        check_launch(self)
        checkpoint = self.run_folder.find_checkpoint(ckpt_path)
        if ckpt_path and checkpoint is None:
            raise UsageError(f"The run folder {self.default_root_dir} has no checkpoint.")
        return checkpoint


def _resolved(options: dict[str, Any]) -> dict[str, Any]:
    for option, (default, ours) in _REPLACED_OPTIONS.items():
        if options.get(option, default) != default:
            raise UsageError(f"trainer.{option} does not apply to RLHF. Use {ours}.")
    if options.get("max_steps", -1) == -1 and not (options.get("max_epochs") or options.get("max_time")):
        options["max_epochs"] = 1
    options["logger"] = options["logger"] or False
    interval = options["val_check_interval"]
    if not isinstance(interval, int | float | None):  # each rank would go by its own clock, and they would hang
        raise UsageError(f"trainer.val_check_interval counts iterations, so it cannot be the time {interval}.")
    require_positive(val_check_interval=interval)
    if isinstance(interval, float) and interval > 1:
        if not interval.is_integer():
            raise UsageError(f"trainer.val_check_interval is {interval}: neither iterations nor a share of an epoch.")
        interval = options["val_check_interval"] = int(interval)
    if options["check_val_every_n_epoch"] and interval == DEFAULTS["val_check_interval"]:
        options["val_check_interval"] = None  # by epoch, as asked
    elif isinstance(interval, float):  # a share of an epoch, which Lightning takes only along with this
        options["check_val_every_n_epoch"] = options["check_val_every_n_epoch"] or 1
    if options.get("accelerator") == "mps":
        raise UsageError("Apple's MPS has no float64 for the advantages. Set trainer.accelerator to cpu.")
    if options.get("accelerator", "auto") == "auto":  # which Lightning may take for MPS
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if options.get("precision") is None and options["accelerator"] in ("cuda", "gpu") and _gpu_has_bf16():
        options["precision"] = "bf16-mixed"
    return options | strategy_options(options)


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
