"""Rewards score responses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.rewards.base import Reward, Verdict
from lit_rlhf.rewards.by_source import BySourceReward
from lit_rlhf.rewards.code.reward import CodeReward
from lit_rlhf.rewards.function import FunctionReward
from lit_rlhf.rewards.graders.gsm8k import GSM8KReward
from lit_rlhf.rewards.graders.math import MathReward
from lit_rlhf.rewards.graders.text import ExactMatchReward, RegexReward
from lit_rlhf.rewards.judge import JudgeReward
from lit_rlhf.rewards.length import LengthPenalty, OverlongPenalty

if TYPE_CHECKING:
    from lit_rlhf.rewards.classifier import ClassifierReward
    from lit_rlhf.rewards.ensemble import EnsembleReward

__all__ = [
    "BySourceReward",
    "ClassifierReward",
    "CodeReward",
    "EnsembleReward",
    "ExactMatchReward",
    "FunctionReward",
    "GSM8KReward",
    "JudgeReward",
    "LengthPenalty",
    "MathReward",
    "OverlongPenalty",
    "RegexReward",
    "Reward",
    "Verdict",
]

# As commands and configs may call them, and as they are logged.
SHORT_NAMES = {
    "gsm8k": "GSM8KReward",
    "math": "MathReward",
    "exact_match": "ExactMatchReward",
    "regex": "RegexReward",
    "by_source": "BySourceReward",
    "code": "CodeReward",
    "judge": "JudgeReward",
    "classifier": "ClassifierReward",
    "ensemble": "EnsembleReward",
    "length": "LengthPenalty",
    "overlong": "OverlongPenalty",
}


def class_name_for(name: str) -> str:
    """The class that a short name stands for, however it is spelt. Any other name is given back."""
    return SHORT_NAMES.get(name.lower().replace("-", "_"), name)


def unknown_reward(name: str) -> UsageError:
    known = f"Use one of {', '.join(SHORT_NAMES)}, or file.py:function."
    return UsageError(f"There is no reward {name!r}.{suggest(name, SHORT_NAMES)} {known}")


def __getattr__(name: str) -> Any:
    """Reward models need torch, which `lit-rlhf score` does without."""
    if name not in ("ClassifierReward", "EnsembleReward"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.removesuffix('Reward').lower()}"), name)
