"""Puts advice into another trainer's options. In a sentence, backticks mark what to type."""

import re
from collections.abc import Iterable
from functools import partial

from lit_rlhf.conditions import Condition, NoLearning
from lit_rlhf.logs.trainers import Trainer

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_OUR_OPTIONS = re.compile(r"`(--[^`]*|[A-Z]\w+)`")  # flags, or a class for a config


def in_their_options(advice: str, trainer: Trainer) -> str:
    """Without the sentences on an option that it lacks."""
    if trainer.options is None:
        return advice
    sentences = []
    for sentence in _SENTENCE_END.split(advice):
        theirs = {ours: _flags(ours, trainer) for ours in _OUR_OPTIONS.findall(sentence)}
        if all(theirs.values()):
            sentences.append(_OUR_OPTIONS.sub(lambda found: f"`{theirs[found[1]]}`", sentence))  # noqa: B023
    return " ".join(sentences)


def advise_for(trainer: Trainer, conditions: Iterable[Condition]) -> None:
    """Makes those that give advice give it in this trainer's options."""
    for condition in conditions:
        if isinstance(condition, NoLearning):
            condition.reword = partial(in_their_options, trainer=trainer)


def _flags(ours: str, trainer: Trainer) -> str:
    options, theirs = trainer.options or {}, []
    for flag in re.split(r" (?=--)", ours):
        name, _, value = flag.partition(" ")
        if pattern := options.get(flag) or options.get(name):
            theirs.append(pattern.replace("{}", value) if value else re.sub(r"[ =]*\{\}", "", pattern))
    return " ".join(theirs)
