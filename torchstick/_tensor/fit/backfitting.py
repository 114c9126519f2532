"""The driver of a fit: add the terms that the evidence supports, and refine each against the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..evidence import sites_at
from .effects import Effect, best_effect
from .packing import paired_capacity
from .search import SEARCH_VAR, neighbours, search
from .table import Table
from .weak_effects import WeakEffects, fit_weak_effects

ROUNDS, SWEEPS = 4, 2
# Later searches only look for what the first one's finds were hiding.
LATER_EFFORT = 0.2


@dataclass
class Terms:
    table: Table
    tensors: int
    weak: WeakEffects
    effects: list[Effect] = field(default_factory=list)
    parts: list[Tensor] = field(default_factory=list)  # each effect's scores

    @property
    def tensor_scores(self) -> Tensor:
        return sum(self.parts, torch.zeros_like(self.weak.held_out))

    @property
    def scores(self) -> Tensor:
        """With the weak effects held out, so that what they overfit stays there to be explained."""
        return self.weak.held_out + self.tensor_scores

    def fit_weak(self) -> WeakEffects:
        spare = min(self.tensors - len(self.effects), 2 * self.tensors // 3)
        return fit_weak_effects(self.table, self.tensor_scores, paired_capacity(spare, self.table.slots))

    def grow(self, sets: Tensor) -> bool:
        """Add effects up to the first that is in doubt. Returns whether any was not."""
        before = len(self.effects)
        while len(self.effects) < self.tensors:
            self.effects.append(best_effect(self.table, self.scores, sets))
            self.parts.append(self.effects[-1].scores(self.table))
            if self.effects[-1].gain < 0:
                break
        return any(effect.gain > 0 for effect in self.effects[before:])

    def refine(self) -> None:
        """Let each effect move to a neighbouring set, given the others."""
        for index, effect in enumerate(self.effects):
            if len(effect.sets):
                rest = self.scores - self.parts[index]
                near = neighbours(self.table, sites_at(rest, self.table.mass), effect.sets[0])
                self.effects[index] = best_effect(self.table, rest, near, effect.sets[:16])
                self.parts[index] = self.effects[index].scores(self.table)

    def drop_doubtful(self) -> None:
        kept = [index for index, effect in enumerate(self.effects) if effect.gain > 0]
        self.effects, self.parts = [self.effects[i] for i in kept], [self.parts[i] for i in kept]


def backfit(table: Table, tensors: int, effort: float, report: Callable[[str], object]) -> Terms:
    """One tensor stands alone. More come with weak effects, and whichever of the two explains more goes first."""
    terms = Terms(table, tensors, WeakEffects.none(table))
    if not (table.seen_levels > 1).any():
        return terms
    report("search")
    sites = sites_at(terms.scores, table.mass)
    alone = table.evidence_alone(sites, SEARCH_VAR)
    found, weak_lead = search(table, sites, alone, effort), False
    if tensors > 1:
        report("weak effects")
        weak = terms.fit_weak()
        weak_lead = weak.gain > max(best_effect(table, terms.scores, found).gain, 0)
        terms.weak = weak if weak_lead else terms.weak
    for turn in range(ROUNDS):
        if turn or weak_lead:
            report("search")
            terms.drop_doubtful()
            found = torch.cat([found, search(table, sites_at(terms.scores, table.mass), alone, LATER_EFFORT * effort)])
        report("refine")
        grew = terms.grow(found)
        for _ in range(SWEEPS):
            terms.refine()
        if tensors > 1:
            report("weak effects")
            terms.weak = terms.fit_weak()
        if not grew or len(terms.effects) == tensors:
            break
    return terms
