"""Calibrating the predictive on held-out rows."""

import torch
from torch import Tensor

from .._likelihood import charge
from .._targets import Targets
from .._tree.structure import StickTree
from .model import BayesianSticks
from .predictive import log_predictive
from .rows import Rows, Stream


def calibrated(tree: StickTree, mean: Tensor, var: Tensor, calibration: Tensor) -> Tensor:
    """The log-predictive with its variances scaled, and then tempered. ``calibration`` is both factors' logarithms."""
    log_var_scale, log_temperature = calibration.unbind()
    return temper(log_predictive(tree, mean, var * log_var_scale.exp()), log_temperature)


def temper(log_probs: Tensor, log_temperature: Tensor) -> Tensor:
    return (log_probs * (-log_temperature).exp()).log_softmax(-1)


def fit_calibration(model: BayesianSticks, data: Stream[Rows], rows: int) -> Tensor:
    """The most probable calibration. A standard normal prior keeps it finite when every row is classified right."""
    moments = data.map(lambda block: (model.moments(block[0]), block[1]), 2 * rows * model.tree.num_sticks)
    calibration = model.prior_log_scale.new_zeros(2)

    def objective() -> Tensor:
        loss, grad = calibration.new_zeros((), dtype=torch.float64), torch.zeros_like(calibration)

        def add(block: tuple[tuple[Tensor, Tensor], Targets]) -> None:
            (mean, var), targets = block
            with torch.enable_grad():
                trial = calibration.detach().requires_grad_()
                costs = -calibrated(model.tree, mean, var, trial)
                losses = (
                    costs.gather(1, targets.values[:, None]) if targets.is_labels else charge(targets.values, costs)
                )
                total = losses.sum(dtype=loss.dtype)
                grad.add_(torch.autograd.grad(total, trial)[0])
            loss.add_(total)

        moments.accumulate(add, loss, grad)
        calibration.grad = (grad + calibration) / rows
        return (loss + calibration.square().sum() / 2) / rows

    optimizer = torch.optim.LBFGS([calibration], max_iter=30, tolerance_change=1e-7, line_search_fn="strong_wolfe")
    optimizer.step(objective)
    return calibration.detach()
