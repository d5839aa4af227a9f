"""What the tests share that compare a layout of ranks with one process."""

import functools
from unittest.mock import patch

from torch.distributed.device_mesh import init_device_mesh

from lit_rlhf import ShardedStrategy
from lit_rlhf.callbacks import GradientGuard, Rollback
from lit_rlhf.conditions import Above
from tests.tiny import Run, read_metrics, variety

SMALL = {"micro_batch_tokens": 16}  # so that there are more micro-batches than stages
PPO, GRPO = SMALL | {"mini_batches": 1}, SMALL | {"algorithm": "grpo"}
WARM = {"temperature": 0.7, "samples_per_prompt": 3, "rewards": [variety]}


def on(ranks, arguments):
    return {"devices": ranks, "strategy": ShardedStrategy(**arguments)}


def reuse_meshes():
    """Each run would leave its own process groups behind, whose threads slow the later ones down."""
    patch("lit_rlhf.parallel.dims.init_device_mesh", functools.cache(init_device_mesh)).start()


def loading_whole():
    """Gathering each matrix for the probes would take most of a run's time."""
    return patch("lit_rlhf.models.loading._staging", lambda kind, mesh: kind)


def rolled_back(folder, policy, *callbacks, **trainer):
    """The first iteration is undone, and every gradient is clipped."""
    rollback = Rollback(Above("step", 0.5, cooldown=99), lr_factor=1.0, kl_factor=1.0, kl_floor=0.0)
    callbacks = [*callbacks, rollback, GradientGuard(limit=1e-2)]
    return Run(folder, policy, PPO, WARM, callbacks, checkpoint_every=2, max_steps=3, **trainer)


def joined(results, key):
    """The ranks' tensors, by name; or a list of such."""
    if isinstance(results[0][key], list):
        return [joined([{key: result[key][at]} for result in results], key) for at in range(len(results[0][key]))]
    return {name: tensor for result in results for name, tensor in result[key].items()}


def numbers(folder):
    table = read_metrics(folder, without_times=True)
    return [{name: float(value) for name, value in row.items() if value} for row in table]
