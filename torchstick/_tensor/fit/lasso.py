"""A path of elastic group lasso fits, for every fold of a cross-validation and every variant in one batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ..evidence import slopes_at
from .design import Design

PENALTIES, PENALTY_RATIO, STEPS = 16, 0.7, 30


@dataclass(frozen=True)
class Lasso:
    """Values are ``(F, variants, folds, S)``, and biases ``(variants, folds, S, 1)``."""

    design: Design
    allowed: Tensor  # (F, variants, folds, 1)
    ridges: Tensor  # (variants, 1, 1) multiples of the lasso's penalty
    mass: Tensor  # (folds, K, N), which sums to 1 in each fold
    rest: Tensor  # (S, N)

    def path(self) -> Iterator[tuple[Tensor, Tensor]]:
        """From the penalty that leaves no effect downwards, by accelerated proximal gradient steps."""
        values = self.rest.new_zeros(*self.allowed.shape[:3], len(self.rest))
        bias, curvature = self.rest.new_zeros(*values.shape[1:], 1), 0.25 if len(self.rest) == 1 else 0.5
        # The margin is for the folds, whose variances are not quite those of all rows.
        rate = 1 / (1.25 * curvature * max(self.design.largest_variance(self.mass[-1].sum(0)), 1e-3))
        threshold = rate * self._norms(self.design.transposed(self._slopes(values, bias))).max().clamp(min=1e-12)
        for _ in range(PENALTIES):
            threshold, ahead = threshold * PENALTY_RATIO, (values, bias)
            scale = self.allowed / (1 + threshold * self.ridges)
            for step in range(STEPS):
                slopes, before, push = self._slopes(*ahead), (values, bias), step / (step + 3)
                values = ahead[0].add(self.design.transposed(slopes), alpha=rate)
                values = values * (scale * (1 - threshold / self._norms(values)).clamp(min=0))
                bias = ahead[1] + slopes.sum(-1, keepdim=True) / curvature
                ahead = values.lerp(before[0], -push), bias.lerp(before[1], -push)
            yield values, bias

    def _slopes(self, values: Tensor, bias: Tensor) -> Tensor:
        return slopes_at(self.rest + self.design.product(values) + bias, self.mass)

    def _norms(self, values: Tensor) -> Tensor:
        return self.design.totals(values.square().sum(-1, keepdim=True)).sqrt()
