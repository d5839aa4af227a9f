"""Draws prompts that the policy solves at times more often than those it always or never solves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

EASY, HARD = 0.75, 0.25  # a prompt's last mean score, on a scale from the run's lowest score to its highest
SETTLED_WEIGHT = 0.2  # of an easy or a hard prompt; any other, or one not seen yet, has 1


class Difficulty:
    """A pass over the prompts keeps the weights that it began with, so that a batch can be known ahead."""

    def __init__(self, prompts: int) -> None:
        self.means = np.full(prompts, np.nan, np.float32)
        self.low, self.high = math.inf, -math.inf
        self._settled: dict[int, bytes] = {}  # for each pass that has begun, a byte for each prompt

    def note(self, rows: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        for row, scores in zip(rows, groups, strict=True):
            if scored := [score for score in scores if math.isfinite(score)]:
                self.means[row] = sum(scored) / len(scored)
                self.low, self.high = min(self.low, *scored), max(self.high, *scored)

    def draw(self, epoch: int, order: np.ndarray, seed: int) -> np.ndarray:
        """As many rows as `order` has, each in proportion to its weight. With equal weights, each once."""
        if epoch not in self._settled:
            share = (self.means - self.low) / (self.high - self.low) if self.high > self.low else self.means * np.nan
            self._settled[epoch] = ((share <= HARD) | (share > EASY)).tobytes()
        weights = np.where(np.frombuffer(self._settled[epoch], bool)[order], SETTLED_WEIGHT, 1.0)
        if weights.min() == weights.max():
            return order
        edges, dice = weights.cumsum(), np.random.default_rng(seed)
        evenly_spaced = (np.arange(len(order)) + dice.random()) * edges[-1] / len(order)
        return dice.permutation(order[edges.searchsorted(evenly_spaced).clip(max=len(order) - 1)])

    def forget_before(self, epoch: int) -> None:
        self._settled = {each: settled for each, settled in self._settled.items() if each >= epoch}

    def state_dict(self) -> dict[str, Any]:
        settled = {epoch: each.hex() for epoch, each in self._settled.items()}
        return {"means": self.means.tobytes().hex(), "range": (self.low, self.high), "settled": settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.means = np.frombuffer(bytes.fromhex(state["means"]), np.float32).copy()
        self.low, self.high = state["range"]
        self._settled = {epoch: bytes.fromhex(each) for epoch, each in state["settled"].items()}
