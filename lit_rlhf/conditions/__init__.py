"""When a callback acts: small state machines over a run's metrics, in plain Python."""

from lit_rlhf.conditions.base import Condition, Reading
from lit_rlhf.conditions.collapse import Collapse, RewardHacking
from lit_rlhf.conditions.limits import Above, Below, NonFinite
from lit_rlhf.conditions.no_learning import NoLearning
from lit_rlhf.conditions.parsing import When, parse_conditions
from lit_rlhf.conditions.signs import (
    DeadGradient,
    EntropyBlowup,
    GradientClimb,
    LengthCollapse,
    LengthRunaway,
    NegativeKL,
    SamplerDrift,
)
from lit_rlhf.conditions.supervised import ChosenUnlikely, LossSpike, Overfitting
from lit_rlhf.conditions.trends import Drop, Plateau, Spike, Swing

__all__ = [
    "Above",
    "Below",
    "ChosenUnlikely",
    "Collapse",
    "Condition",
    "DeadGradient",
    "Drop",
    "EntropyBlowup",
    "GradientClimb",
    "LengthCollapse",
    "LengthRunaway",
    "LossSpike",
    "NegativeKL",
    "NoLearning",
    "NonFinite",
    "Overfitting",
    "Plateau",
    "Reading",
    "RewardHacking",
    "SamplerDrift",
    "Spike",
    "Swing",
    "When",
    "parse_conditions",
]
