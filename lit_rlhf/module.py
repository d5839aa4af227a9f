"""A released import path."""

from lit_rlhf.modules.rl import RLHFModule

__all__ = ["RLHFModule"]
