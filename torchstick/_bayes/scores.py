"""Fitting the class scores behind coupled sticks: softmax regression with a Gaussian prior."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from .rows import Rows, Stream
from .summary import Summary

# The prior's standard deviation of a score for a typical row.
SCORE_SCALE = 8.0
BIAS_SCALE = 10.0
# A guess at p(1 - p) on a class's own rows. It only preconditions.
CURVATURE = 0.1


def fit_scores(
    data: Stream[Rows], summary: Summary, centre: Tensor, bias: bool, max_passes: int, tol: float, bar: "tqdm[Any]"
) -> tuple[Tensor, Tensor, bool]:
    """The most probable weight and bias by L-BFGS, and whether it converged.

    The unknowns lie along the features' axes, in units that make the Hessian close to the identity.
    """
    counts = summary.class_counts[:, None].to(centre)
    prior_scale = SCORE_SCALE / summary.radius
    signal = CURVATURE * (counts + counts.mean())
    unit = (1 + signal * (summary.variances * prior_scale**2).to(centre)).rsqrt()
    bias_unit = (1 + signal[:, 0] * BIAS_SCALE**2).rsqrt() * bias
    free, free_bias = torch.zeros_like(unit), torch.zeros_like(bias_unit)
    inputs = data.map(
        lambda rows: (summary.along_axes(rows[0] - centre), rows[1]),
        lambda rows: rows[0].numel() + rows[1].values.numel(),
    )

    def objective() -> Tensor:
        weight, intercept = free * unit, free_bias * bias_unit  # standard normal under the prior
        loss, grad, grad_bias = counts.new_zeros((), dtype=torch.float64), torch.zeros_like(free), 0 * free_bias

        def add(block: Rows) -> None:
            features, targets = block
            scores = torch.addmm(intercept, features, weight.T, beta=BIAS_SCALE, alpha=prior_scale)
            values = targets.values if targets.is_labels else targets.values.to(scores)
            with torch.enable_grad():
                losses = F.cross_entropy(scores.requires_grad_(), values, reduction="none")
                (residuals,) = torch.autograd.grad(losses.sum(), scores)
            loss.add_(losses.sum(dtype=loss.dtype))
            grad.addmm_(residuals.T, features, alpha=prior_scale)
            grad_bias.add_(residuals.sum(0), alpha=BIAS_SCALE)

        inputs.accumulate(add, loss, grad, grad_bias)
        free.grad, free_bias.grad = grad.add_(weight).mul_(unit), grad_bias.add_(intercept).mul_(bias_unit)
        bar.update()
        return loss + (weight.square().sum() + intercept.square().sum()).double() / 2

    optimizer = torch.optim.LBFGS(
        [free, free_bias],
        max_iter=max_passes,
        max_eval=max_passes,
        tolerance_change=tol / 100 * float(counts.sum()),
        history_size=5,
        line_search_fn="strong_wolfe",
    )
    optimizer.step(objective)
    weight = free * unit * prior_scale
    weight = weight if summary.axes is None else weight @ summary.axes.T
    return (
        weight,
        free_bias * bias_unit * BIAS_SCALE - weight @ centre,
        optimizer.state[free]["func_evals"] < max_passes,
    )
