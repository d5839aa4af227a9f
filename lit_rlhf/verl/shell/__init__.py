"""Works out which commands a bash script would run, and with which arguments, without running any."""

from lit_rlhf.verl.shell.evaluator import Command, Evaluator
from lit_rlhf.verl.shell.unknown import unknown_parts, without_unset

__all__ = ["Command", "Evaluator", "unknown_parts", "without_unset"]
