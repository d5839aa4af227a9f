"""Chooses few cases in which each pair of features meets."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Case = Mapping[str, str]  # a level for each feature
Pair = frozenset[tuple[str, str]]


def pairs(case: Case) -> set[Pair]:
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


@dataclass(frozen=True)
class Matrix:
    features: Mapping[str, Mapping[str, dict[str, Any]]]  # the config of each level. The first is the plainest
    refused: Sequence[tuple[Case, str]]  # the levels that cannot meet, and what the error must name

    @property
    def plainest(self) -> dict[str, str]:
        return {feature: next(iter(levels)) for feature, levels in self.features.items()}

    def is_refused(self, case: Case) -> bool:
        return any(levels.items() <= case.items() for levels, _ in self.refused)

    def working_cases(self, seed: int, only: Mapping[str, Any] | None = None) -> Iterator[Case]:
        """They hold every pair that is not refused. Each takes, level by level, the most pairs still unmet."""
        dice, features = random.Random(seed), only or self.features
        levels = [(feature, level) for feature in features for level in features[feature]]
        couples = (dict(couple) for couple in itertools.combinations(levels, 2))
        unmet = {frozenset(couple.items()) for couple in couples if len(couple) == 2 and not self.is_refused(couple)}
        while unmet:
            case = dict(dice.choice(sorted(map(sorted, unmet))))
            for feature in dice.sample(list(features), len(features)):
                shuffled = dice.sample(list(features[feature]), len(features[feature]))
                options = [option for level in shuffled if not self.is_refused(option := {feature: level} | case)]
                case = max(options, key=lambda option: len(pairs(option) & unmet))
            unmet -= pairs(case)
            yield self.plainest | case
