"""Maximising the ELBO of all sticks at once, one pass over the data a step.

With ω = 2 ∂B/∂v of the bound B, a natural-gradient step of size one is

    Λ <- Λ0 + Σ n ω x xᵀ,    μ <- μ + Λ⁻¹ ∂ELBO/∂μ,

which for Jaakkola and Jordan's bound is their closed-form update. Two additions make it dependable.
A stick whose ELBO would fall stays where it is and shortens its step. And the last few steps correct
Λ⁻¹ as in L-BFGS, which makes up for the correlations that a diagonal Λ leaves out, and for the
closed form's crawl on separable data.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .pairs import Pairs
from .precision import Diagonal, Full
from .rows import Stream

MEMORY = 4
# An uphill step that fails at this length has met rounding error.
SHORTEST_STEP = 1e-7
P = TypeVar("P", Diagonal, Full)


class Design(NamedTuple):
    """A block of the sticks' regressions."""

    inputs: Tensor  # (N, F)
    pairs: Pairs
    offsets: Tensor | float  # (P,)


@dataclass(frozen=True)
class Belief(Generic[P]):
    mean: Tensor
    precision: P


@dataclass(frozen=True)
class Point(Belief[P]):
    """A posterior, and what a pass over the data says about it. None of that depends on the prior."""

    cost: Tensor  # (S,) the bound on the expected negative log-likelihood
    slope: Tensor  # (S, F) its gradient in the mean
    curvature: Tensor  # Σ n ω x xᵀ, shaped as the precision

    def elbo(self, prior: Belief[P]) -> Tensor:
        shift = self.mean - prior.mean
        return -self.cost - self.precision.divergence(prior.precision) - _dot(shift, prior.precision.times(shift)) / 2

    def gradient(self, prior: Belief[P]) -> Tensor:
        return prior.precision.times(prior.mean - self.mean).sub_(self.slope)


def evaluate(data: Stream[Design], mean: Tensor, precision: P, bound: str) -> Point[P]:
    cost, slope = mean.new_zeros(len(mean), dtype=torch.float64), torch.zeros_like(mean)
    curvature = type(precision)(precision.value.new_zeros(precision.value.shape))

    def add(block: Design) -> None:
        inputs, pairs, offsets = block
        moments = (pairs.dot(inputs, mean) + offsets, precision.pair_variances(pairs, inputs))
        with torch.enable_grad():
            costs = pairs.costs(moments[0].requires_grad_(), moments[1].requires_grad_(), bound)
            by_mean, by_var = torch.autograd.grad(costs.sum(), moments)
        cost.index_add_(0, pairs.sticks, costs.double())
        slope.add_(pairs.combine(inputs, by_mean))
        curvature.add_outer_products_(pairs, inputs, 2 * by_var.clamp(min=0))

    data.accumulate(add, cost, slope, curvature.value)
    return Point(mean, precision, cost, slope, curvature.value)


def ascend(
    data: Stream[Design], point: Point[P], prior: Belief[P], bound: str, tol: float
) -> Iterator[tuple[Point[P], float]]:
    """The given point and ever better ones, with their ELBO, until no stick expects a relative gain of ``tol``."""
    kind, elbo = type(point.precision), point.elbo(prior)
    step = torch.ones_like(point.mean[:, 0])
    memory: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    while True:
        yield point, float(elbo.sum())
        gradient, old = point.gradient(prior), point.precision
        target = kind(prior.precision.value + point.curvature)
        growth = target.diagonal() / old.diagonal()
        precision = kind(old.value.lerp(target.value, _by_stick(step, old.value)))
        move = _quasi_newton(gradient, precision, memory)
        # What a whole step promises. A short step's promise would make a rejection look like convergence.
        gain = (
            _dot(gradient, move).maximum(_dot(gradient, precision.solve(gradient))) + _dot(growth - 1, growth.log()) / 2
        )
        if not ((gain > tol * (1 + elbo.abs())) & (step > SHORTEST_STEP)).any():
            return

        del target, growth  # before the pass, which is the peak of memory
        trial = evaluate(data, point.mean + move.mul_(step[:, None]), precision, bound)
        change = gradient.sub_(trial.gradient(prior))
        # A true curvature is at least the prior's. Less means that the new variances moved the gradient.
        usable = _dot(move, change) > _dot(move, prior.precision.times(move))
        memory.append((move, change.nan_to_num_(0, 0, 0), (1 / _dot(move, change)).where(usable, 0).nan_to_num(0, 0)))

        trial_elbo = trial.elbo(prior)
        better = trial_elbo >= elbo
        point = trial if better.all() else _choose(better, trial, point)
        elbo, step = trial_elbo.where(better, elbo), (2 * step).clamp(max=1).where(better, step / 4)
        del trial, precision


def _quasi_newton(gradient: Tensor, precision: P, memory: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """The two-loop recursion of L-BFGS for each stick, starting from its covariance."""
    direction, shares = gradient.clone(), []
    for move, change, weight in reversed(memory):
        shares.append(weight * _dot(move, direction))
        direction.addcmul_(change, shares[-1][:, None], value=-1)
    direction = precision.solve(direction)
    for (move, change, weight), share in zip(memory, reversed(shares), strict=True):
        direction.addcmul_(move, (share - weight * _dot(change, direction))[:, None])
    return direction


def _choose(mask: Tensor, first: Point[P], second: Point[P]) -> Point[P]:
    def pick(a: Tensor, b: Tensor) -> Tensor:
        return a.where(_by_stick(mask, a), b)

    return Point(
        pick(first.mean, second.mean),
        type(first.precision)(pick(first.precision.value, second.precision.value)),
        pick(first.cost, second.cost),
        pick(first.slope, second.slope),
        pick(first.curvature, second.curvature),
    )


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)


def _by_stick(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
