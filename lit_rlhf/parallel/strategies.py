"""Lightning strategies for one process and for FSDP2, and the choice between them."""

import atexit
import signal
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy

from lit_rlhf.errors import UsageError, first_line, require_choice, require_positive
from lit_rlhf.parallel.checkpoints import FolderCheckpoints
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.failures import FailureWatch
from lit_rlhf.protocols import HearsOfAborts

PRECISIONS = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}
EXIT_SECONDS = 60  # for a process to end, after a failure


class SingleProcessStrategy(FolderCheckpoints, SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would move weights and moments to the host, which may lack the room, before the export."""
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()


class ShardedStrategy(FolderCheckpoints, ModelParallelStrategy):
    """FSDP2, alone or with tensor, sequence, pipeline and expert parallel.

    Args:
        tensor_parallel_size: Ranks that split each layer's matrices among them.
        sequence_parallel_size: Ranks that split each row of tokens among them.
        pipeline_parallel_size: Stages that split the layers among them. Each is an equal run of the ranks.
        expert_parallel_size: Neighbouring ranks that split the experts of each layer of a mixture among them, and send
            each other tokens. They are among the ranks that shard a layer, so this multiplies with no other size.
        shard_size: Ranks that FSDP2 shards one copy over, such as a node's, for hybrid sharding. By default, all.
        cpu_offload: Keep weights, gradients and optimizer state on the host, and step the optimizers there.
        timeout_minutes: How long a rank waits for the others, which may be sampling or scoring.
    """

    def __init__(
        self,
        *,
        tensor_parallel_size: int = 1,
        sequence_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        expert_parallel_size: int = 1,
        shard_size: int | None = None,
        cpu_offload: bool = False,
        timeout_minutes: float = 60.0,
    ) -> None:
        require_positive(timeout_minutes=timeout_minutes)
        # Offloaded tensors need collectives on the host too.
        backend = "cpu:gloo,cuda:nccl" if cpu_offload and torch.cuda.is_available() else None
        self.dims = ParallelDims(
            is_sharded=True,
            tensor_size=tensor_parallel_size,
            sequence_size=sequence_parallel_size,
            pipeline_size=pipeline_parallel_size,
            expert_size=expert_parallel_size,
            shard_size=shard_size,
            cpu_offload=cpu_offload,
            timeout=timedelta(minutes=timeout_minutes),
        )
        super().__init__(process_group_backend=backend, timeout=self.dims.timeout)
        self._failures: FailureWatch | None = None
        self._first_cause: str | None = None

    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._failures = FailureWatch(lambda: trainer.interrupted, self._release_children, self._abort)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if trainer.state.fn == "fit":
            super().setup_optimizers(trainer)
            if trainer.checkpoint_callbacks:  # now, and not hours into the run
                self._writing_group = _host_group(self.dims.timeout)

    def model_to_device(self) -> None:
        """FSDP2 has placed the weights. Lightning would move offloaded ones back."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Put off until after `setup`, which would likewise move their state."""

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)  # first, as the other ranks end soon after they hear of it
        if self._failures is not None and not isinstance(exception, KeyboardInterrupt):
            cause = self._failures.report(exception)
            # A collective that lost its peer raises RuntimeError, which says nothing of why.
            self._first_cause = cause if isinstance(exception, RuntimeError) else None
            if self.root_device.type == "cuda":  # Lightning closes NCCL at exit, which may wait for ranks that are gone
                atexit.register(signal.alarm, EXIT_SECONDS)

    def root_cause(self, exception: BaseException) -> BaseException:
        """For a callback's `on_exception`: another rank's failure, if this is what came of it."""
        cause = self._failures.cause if self._failures is not None else None
        return UsageError(cause) if cause and isinstance(exception, RuntimeError) else exception

    def teardown(self) -> None:
        if self._failures is not None:
            self._failures.close()
        if self._writing_group is not None:
            dist.destroy_process_group(self._writing_group)
            self._writing_group = None
        cause, self._failures, self._first_cause = self._first_cause, None, None
        super().teardown()
        if cause is not None:
            raise UsageError(cause)

    def _abort(self, error: UsageError) -> None:
        """A rank that waits under NCCL never gets to `on_exception`. An `on_abort` must make no collective."""
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        for callback in getattr(trainer, "callbacks", []):
            if isinstance(callback, HearsOfAborts):
                callback.on_abort(trainer, self.lightning_module, error)

    def _release_children(self) -> None:
        """Or Lightning's launcher would kill this rank as soon as one of its children has exited."""
        getattr(self.launcher, "procs", []).clear()


def _host_group(timeout: timedelta) -> dist.ProcessGroup:
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise UsageError(
            f"The ranks cannot connect through gloo, which they need to write checkpoints: {first_line(error)} "
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from error


def strategy_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """What to change in a Trainer's `options`, so that more than one process means FSDP2."""
    strategy = options.get("strategy", "auto")
    if not isinstance(strategy, Strategy):
        require_choice("trainer.strategy", strategy, ("auto", "fsdp", "fsdp2"))
    elif not isinstance(strategy, ShardedStrategy):
        return {}
    hardware = {name: options[name] for name in ("accelerator", "devices", "num_nodes") if name in options}
    try:
        # Only a Trainer knows what "auto" or "0,1" comes to on this machine.
        plain = Trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            plugins=LightningEnvironment(),
            **hardware,
        )
    except (ValueError, TypeError) as error:
        raise UsageError(f"Cannot use {hardware}: {first_line(error)}") from error
    processes = plain.num_devices * hardware.get("num_nodes", 1)
    if isinstance(strategy, ShardedStrategy):
        strategy.dims.require_fit(processes)
        return {}
    return {"strategy": ShardedStrategy() if processes > 1 else SingleProcessStrategy(plain.strategy.root_device)}


def dims_of(trainer: Trainer) -> ParallelDims:
    """How this trainer lays models out, or the reason that RLHF cannot run under it."""
    strategy = trainer.strategy
    require_choice("trainer.precision", str(trainer.precision), PRECISIONS)
    if isinstance(strategy, ShardedStrategy):
        dims = strategy.dims
    elif isinstance(strategy, ModelParallelStrategy):
        dims = ParallelDims(is_sharded=True, tensor_size=strategy.device_mesh["tensor_parallel"].size())
    elif trainer.world_size == 1:
        dims = ParallelDims()
    else:
        raise UsageError(
            f"RLHFModule runs on several ranks under FSDP2 alone, not under this {type(strategy).__name__}. "
            "Use lit_rlhf.RLHFTrainer, or strategy=lit_rlhf.ShardedStrategy()."
        )
    dims.require_fit(trainer.num_devices * trainer.num_nodes)
    return replace(dims, device=strategy.root_device, dtype=PRECISIONS[trainer.precision])
