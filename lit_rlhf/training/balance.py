"""Packs responses into micro-batches of equal cost, and distributes them over the ranks.

FSDP2's ranks move in lockstep, so each step takes as long as its costliest micro-batch.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from lit_rlhf.batch import TokenIds
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.packing import Packing

LONG_PROMPT_ROOM = 3  # a micro-batch may reach this many times a long prompt, rather than compute it again
CELLS_PER_TOKEN = 16  # the loss sees a micro-batch as [rows, T], whose padding must stay small beside activations
WORTH_CUTTING = 0.02  # of the time, before groups are cut finer and their prompts computed more often
FINEST_CUT = 16  # pieces to a micro-batch


@dataclass(slots=True)
class Load:
    """Responses that go through a model in one pass."""

    rows: list[int] = field(default_factory=list)
    tokens: int = 0
    cost: float = 0.0
    longest: int = 0  # sequence, with its prompt
    width: int = 0  # the longest response

    def add(self, more: "Load") -> None:
        self.rows += more.rows
        self.tokens, self.cost = self.tokens + more.tokens, self.cost + more.cost
        self.longest, self.width = max(self.longest, more.longest), max(self.width, more.width)


Plan = list[list[Load]]  # for each step, each replica's micro-batch; some may be empty


def lockstep_cost(plan: Plan) -> float:
    return sum(max(load.cost for load in step) for step in plan)


@dataclass(frozen=True)
class Packer:
    """Every rank makes the same plan, from lengths alone."""

    prompts: Sequence[TokenIds]
    lengths: Sequence[int]
    packing: Packing
    flops: Flops
    replicas: int  # sets of ranks that work on different responses
    budget: int  # tokens in a micro-batch. One sequence may exceed it, and so may a long prompt's group
    ceiling: float = math.inf  # tokens that are known to be the most that fits
    together: int = 1  # neighbouring rows that no cut may part

    def plan(self, rows: Sequence[int]) -> Plan:
        """Groups stay whole unless the budget, or the balance, needs them cut."""
        groups = [
            [self._response(row) for row in group]
            for _, group in groupby(rows[:: self.together], key=lambda row: self.prompts[row])
        ]
        pieces = [piece for group in groups for piece in self._cut(group, math.inf)]
        best, longest = self._distribute(pieces), max(pieces, key=lambda piece: piece.longest)
        prompt = len(self.prompts[longest.rows[0]])
        alone = self.flops.of_prompt(prompt) + self.flops.of_response(prompt, longest.width)
        floor = max(alone, sum(piece.cost for piece in pieces) / self.replicas)
        full = grain = min(self.budget, sum(piece.tokens for piece in pieces) / self.replicas)
        while lockstep_cost(best) > (1 + WORTH_CUTTING) * floor and (grain := grain / 2) >= full / FINEST_CUT:
            finer = self._distribute([piece for group in groups for piece in self._cut(group, grain)])
            best = finer if lockstep_cost(finer) < (1 - WORTH_CUTTING) * lockstep_cost(best) else best
        return best

    def size(self, load: Load, more: Load) -> float:
        """The memory that both take in one pass, in tokens."""
        rows, longest = len(load.rows) + len(more.rows), max(load.longest, more.longest)
        if longest > self.packing.longest:
            return rows * longest
        return max(load.tokens + more.tokens, rows * max(load.width, more.width) / CELLS_PER_TOKEN)

    def _fits(self, load: Load, more: Load, room: float) -> bool:
        if not load.rows:
            return True
        return self.size(load, more) <= room and self.packing.may_share_pass(load.longest, more.longest)

    def _response(self, first: int) -> Load:
        """With those that go together with it, and without its prompt."""
        prompt, rows = len(self.prompts[first]), list(range(first, first + self.together))
        lengths = self.lengths[first : first + self.together]
        cost = sum(self.flops.of_response(prompt, length) for length in lengths)
        return Load(rows, sum(lengths), cost, prompt + max(lengths), max(lengths))

    def _cut(self, group: list[Load], grain: float) -> Iterator[Load]:
        """Pieces that each hold the prompt, and responses of up to `grain` tokens in all."""
        prompt, room = len(self.prompts[group[0].rows[0]]), float(self.budget)
        if self.budget / 2 < prompt < self.packing.longest:
            room = max(room, min(LONG_PROMPT_ROOM * prompt, self.ceiling))
        piece = Load(tokens=prompt, cost=self.flops.of_prompt(prompt))
        for response in sorted(group, key=lambda response: -response.tokens):
            if piece.rows and (
                piece.tokens - prompt + response.tokens > grain or not self._fits(piece, response, room)
            ):
                yield piece
                piece = Load(tokens=prompt, cost=self.flops.of_prompt(prompt))
            piece.add(response)
        yield piece

    def _distribute(self, pieces: list[Load]) -> Plan:
        """Step by step, the largest first. The other replicas fill up to a long sequence, or they would wait for it."""
        waiting, plan = sorted(pieces, key=lambda piece: piece.tokens), []
        size_left, cost_left = sum(self.size(piece, Load()) for piece in pieces), sum(piece.cost for piece in pieces)
        while waiting:
            room = max(self.budget, min(self.size(waiting[-1], Load()), self.ceiling))
            steps_left = math.ceil(size_left / (room * self.replicas))
            level = max(waiting[-1].cost, cost_left / (steps_left * self.replicas)) if steps_left > 1 else math.inf
            plan.append([Load() for _ in range(self.replicas)])
            for piece in self._fill(plan[-1], waiting, room, level):
                size_left, cost_left = size_left - self.size(piece, Load()), cost_left - piece.cost
        return plan

    def _fill(self, step: list[Load], waiting: list[Load], room: float, level: float) -> Iterator[Load]:
        """Give the cheapest micro-batch the largest piece that it has room for, until none has room."""
        cheapest = [(0.0, replica) for replica in range(len(step))]
        while cheapest and waiting:
            _, replica = heapq.heappop(cheapest)
            if (at := self._largest_to_fit(step[replica], waiting, room, level)) >= 0:
                step[replica].add(piece := waiting.pop(at))
                heapq.heappush(cheapest, (step[replica].cost, replica))
                yield piece

    def _largest_to_fit(self, load: Load, waiting: list[Load], room: float, level: float) -> int:
        def is_too_large(piece: Load) -> bool:
            return bool(load.rows) and (load.cost + piece.cost > level or not self._fits(load, piece, room))

        return bisect_left(waiting, True, key=is_too_large) - 1
