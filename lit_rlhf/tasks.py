"""What `--task` chooses between."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple


class Task(NamedTuple):
    module: str  # the names of its classes in `lit_rlhf`
    data: str


TASKS = {
    "rl": Task("RLHFModule", "RolloutDataModule"),
    "sft": Task("SFTModule", "DemonstrationDataModule"),
    "reward": Task("RewardModule", "PreferenceDataModule"),
    "dpo": Task("DPOModule", "PreferenceDataModule"),
}


def task_of(module: Any) -> str:
    """Somebody's own module counts as RL, and may mean anything by `task`."""
    task = getattr(module, "task", None)
    return task if isinstance(task, str) and task in TASKS and hasattr(module, "policy_source") else "rl"


def task_of_metrics(rows: Iterable[Mapping[str, float]]) -> str:
    names: Collection[str] = {name for row in rows for name in row}
    if "train/loss" not in names or "reward/score" in names:
        return "rl"
    return "dpo" if "train/chosen_log_ratio" in names else "reward" if "train/accuracy" in names else "sft"
