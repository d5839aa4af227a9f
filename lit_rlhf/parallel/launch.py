"""Holds the processes that a launcher started against those that the trainer expects."""

import os

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import ParallelStrategy

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.lightning_internals import cluster_environment


def check_launch(trainer: Trainer) -> None:
    """Before the ranks meet, where a mistake would be a traceback, or an hour's wait in silence."""
    cluster, devices, nodes = cluster_environment(trainer), trainer.num_devices, trainer.num_nodes
    if isinstance(cluster, LightningEnvironment):
        if nodes > 1 and "MASTER_PORT" not in os.environ:  # each node would pick a port of its own
            raise UsageError(
                f"trainer.num_nodes is {nodes}, but the nodes cannot find each other. "
                "Set MASTER_ADDR, MASTER_PORT and NODE_RANK on each, or start them with torchrun or srun."
            )
        return

    started, is_slurm = cluster.world_size(), isinstance(cluster, SLURMEnvironment)
    lacks_srun = is_slurm and "SLURM_STEP_ID" not in os.environ  # a batch script has its tasks' other variables
    if not isinstance(trainer.strategy, ParallelStrategy):
        if started > 1 and not lacks_srun:
            warn(
                f"{started} processes were started, and each trains alone. For one run on all of them, "
                "set trainer.devices and trainer.num_nodes."
            )
        return
    if started != devices * nodes:
        fix = f"--nodes={nodes} --ntasks-per-node={devices}" if is_slurm else f"{devices} processes on each node"
        raise UsageError(
            f"trainer.devices × trainer.num_nodes is {devices} × {nodes}, but the launcher started {started}. "
            f"Change those, or ask it for {fix}."
        )
    try:
        cluster.validate_settings(devices, nodes)
    except ValueError as error:
        raise UsageError(first_line(error)) from error
    if started > 1 and lacks_srun:
        warn(f"This process waits for SLURM's {started - 1} other tasks. Start the command with srun, which runs them.")
