"""Stability callbacks. Each works alone, in any LightningModule, with only torch and Lightning installed."""

from lit_rlhf.callbacks.adaptive_kl import AdaptiveKL
from lit_rlhf.callbacks.adaptive_lr import AdaptiveLR
from lit_rlhf.callbacks.add_sft_loss import AddSFTLoss
from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.dual_clip import DualClip
from lit_rlhf.callbacks.early_stop import EarlyStop
from lit_rlhf.callbacks.entropy_bonus import EntropyBonus
from lit_rlhf.callbacks.gradient_guard import GradientGuard
from lit_rlhf.callbacks.kl_schedule import KLSchedule
from lit_rlhf.callbacks.leash import Leash
from lit_rlhf.callbacks.lr_backoff import LRBackoff
from lit_rlhf.callbacks.presets import recommended
from lit_rlhf.callbacks.reference_reset import ReferenceReset
from lit_rlhf.callbacks.rollback import Rollback
from lit_rlhf.callbacks.sampler_guard import SamplerGuard
from lit_rlhf.callbacks.scale_kl import ScaleKL
from lit_rlhf.callbacks.step_brake import StepBrake
from lit_rlhf.callbacks.warn import Warn

__all__ = [
    "AdaptiveKL",
    "AdaptiveLR",
    "AddSFTLoss",
    "Decision",
    "DualClip",
    "EarlyStop",
    "EntropyBonus",
    "GradientGuard",
    "KLSchedule",
    "LRBackoff",
    "Leash",
    "ReferenceReset",
    "Rollback",
    "SamplerGuard",
    "ScaleKL",
    "StabilityCallback",
    "StepBrake",
    "Warn",
    "recommended",
]
