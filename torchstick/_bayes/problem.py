"""A head's rows as K-1 Bayesian logistic regressions, in coordinates that the solver can work in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .model import BayesianSticks
from .pairs import Pairs
from .precision import Diagonal, Full
from .rows import Rows, Stream
from .solver import Belief, Design, Point, ascend, evaluate
from .weights import GaussianWeights, with_ones


class Step(NamedTuple):
    model: BayesianSticks  # for its prior
    point: Point[Any]
    elbo: float


@dataclass(frozen=True)
class Problem:
    model: BayesianSticks
    basis: Tensor | None  # in which a shared covariance is diagonal
    design: Stream[Design]
    bound: str
    tol: float

    @classmethod
    def of(cls, model: BayesianSticks, basis: Tensor | None, data: Stream[Rows], bound: str, tol: float) -> Problem:
        dtype = torch.float64 if model.weights.is_full else model.weights.mean.dtype

        def prepare(block: Rows) -> Design:
            features, targets = block
            inputs, pairs = with_ones(features, model.centre).to(dtype), Pairs.of(model.tree, targets, dtype)
            offsets = 0.0 if model.score_weight is None else pairs.offsets(model.tree, model.scores(features))
            return Design(inputs if basis is None else inputs @ basis, pairs, offsets)

        return cls(
            model, basis, data.map(prepare, lambda block: block.inputs.numel() + 7 * len(block.pairs.rows)), bound, tol
        )

    def prior(self) -> Belief[Any]:
        prior = self.model.prior()
        diagonal = (-2 * prior.log_scale).exp().expand_as(self.model.weights.mean)
        precision = (Full if self.model.weights.is_full else Diagonal).from_diagonal(diagonal)
        return Belief(prior.mean.to(precision.value).expand_as(diagonal), precision)

    def posterior(self) -> Belief[Any]:
        weights = self.model.weights
        precision = Full.of(weights) if weights.is_full else Diagonal.of(weights)
        mean = weights.mean if self.basis is None else weights.mean @ self.basis
        return Belief(mean.to(precision.value), precision)

    def ascend(self, prior: Belief[Any] | None = None, point: Point[Any] | None = None) -> Iterator[Step]:
        """The start and then one step a pass. By default the prior is the model's, and is the start."""
        prior = prior or self.prior()
        point = point or evaluate(self.design, prior.mean.contiguous(), prior.precision, self.bound)
        steps = ascend(self.design, point, prior, self.bound, self.tol)
        return (Step(self.model, point, elbo) for point, elbo in steps)

    def solution(self, step: Step) -> BayesianSticks:
        weights = step.point.precision.to_weights(step.point.mean)
        if self.basis is not None:
            weights = GaussianWeights(weights.mean @ self.basis.T, weights.log_scale, self.basis)
        return replace(step.model, weights=weights)
