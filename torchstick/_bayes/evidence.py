"""Choosing the prior's scale by the evidence, which the ELBO stands in for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from .model import BayesianSticks
from .problem import Problem, Step
from .solver import Point

# How far the scale may move from the default, either way. Separable data or pure noise would take it for ever.
LOG_REACH = math.log(10)
ROUGH_TOL = 1e-3


def ascend_with_evidence(problem: Problem) -> Iterator[Step]:
    """Alternate between a rough posterior and a new scale while that pays, and then refine the best."""
    default, rough = problem.model.prior_log_scale, replace(problem, tol=max(problem.tol, ROUGH_TOL))
    model, point, best = problem.model, None, None
    while True:
        for step in replace(rough, model=model).ascend(point=point):
            yield step
        if best is not None and not step.elbo > best.elbo + 1e-4 * abs(best.elbo):
            break
        best, point = step, step.point
        log_scale = _mackay(model, point).clamp(default - LOG_REACH, default + LOG_REACH)
        model = replace(model, prior_log_scale=log_scale)
    model, point, _ = max(best, step, key=lambda candidate: candidate.elbo)
    yield from replace(problem, model=model).ascend(point=point)


def _mackay(model: BayesianSticks, point: Point[Any]) -> Tensor:
    """MacKay's update: the squared means, over the number of weights that the data determine."""
    width, old = model.in_features, model.prior_log_scale
    determined = (1 - point.precision.marginal_variances()[:, :width] * (-2 * old).exp()).sum()
    new = ((point.mean[:, :width].square().sum() / determined).log() / 2).to(old)
    return new.where(new.isfinite(), old)
