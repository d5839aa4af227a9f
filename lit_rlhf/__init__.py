"""RLHF on PyTorch Lightning that does not waste your run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_rlhf.algorithms.objective import Objective
    from lit_rlhf.data.datamodules import DemonstrationDataModule, PreferenceDataModule
    from lit_rlhf.datamodule import RolloutDataModule
    from lit_rlhf.errors import UsageError
    from lit_rlhf.modules.dpo import DPOModule
    from lit_rlhf.modules.reward import RewardModule
    from lit_rlhf.modules.rl import RLHFModule
    from lit_rlhf.modules.sft import SFTModule
    from lit_rlhf.parallel.strategies import ShardedStrategy
    from lit_rlhf.trainer import RLHFTrainer

__all__ = [
    "DPOModule",
    "DemonstrationDataModule",
    "Objective",
    "PreferenceDataModule",
    "RLHFModule",
    "RLHFTrainer",
    "RewardModule",
    "RolloutDataModule",
    "SFTModule",
    "ShardedStrategy",
    "UsageError",
]

# Lazy, so that the command starts quickly and the callbacks need no transformers.
_HOMES = {
    "DPOModule": "modules.dpo",
    "DemonstrationDataModule": "data.datamodules",
    "Objective": "algorithms.objective",
    "PreferenceDataModule": "data.datamodules",
    "RLHFModule": "modules.rl",
    "RLHFTrainer": "trainer",
    "RewardModule": "modules.reward",
    "RolloutDataModule": "datamodule",
    "SFTModule": "modules.sft",
    "ShardedStrategy": "parallel.strategies",
    "UsageError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
