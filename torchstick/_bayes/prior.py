"""The prior over the sticks' weights: one scale for all weights, and a Gaussian of its own for each bias."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._tree.structure import StickTree
from ..distributions._logit_beta import logit_beta_moments
from .gaussian import gaussian_kl
from .weights import GaussianWeights

# The default prior's standard deviation of w·x for a typical row, whatever the scale and number of the features.
LOGIT_SCALE = {"linear": 4.0, "coupled": 8.0}
COUPLED_BIAS_SCALE = 0.25


def exchangeable_moments(tree: StickTree, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean and variance of each stick's log-odds when class probabilities are uniform on the simplex."""
    return logit_beta_moments(*tree.spans.diff(dim=1).to(dtype).unbind(1))


@dataclass(frozen=True)
class Prior:
    """Independent weights, with means and log-scales that broadcast to ``(S, F)``."""

    mean: Tensor
    log_scale: Tensor

    def kl(self, weights: GaussianWeights) -> Tensor:
        """``(S,)``, the divergence of each stick's posterior."""
        # The prior is isotropic wherever a shared basis mixes inputs, so its variances need no rotating.
        var = weights.marginal_variances() if weights.is_full else weights.axis_variances
        return gaussian_kl(weights.mean - self.mean, var, weights.log_scale, self.log_scale).sum(-1)


def stick_prior(tree: StickTree, sticks: str, in_features: int, bias: bool, log_scale: Tensor) -> Prior:
    """Weights N(0, exp(2 log_scale)). Coupled sticks have the exchangeable mean in their offsets already."""
    if not bias:
        return Prior(torch.zeros_like(log_scale), log_scale)
    if sticks == "linear":
        bias_mean, bias_var = exchangeable_moments(tree, log_scale.dtype)
    else:
        bias_mean, bias_var = log_scale.new_zeros(1), log_scale.new_full((1,), COUPLED_BIAS_SCALE**2)
    return Prior(
        F.pad(bias_mean[:, None], (in_features, 0)),
        torch.cat([log_scale.expand(len(bias_var), in_features), bias_var[:, None].log() / 2], 1),
    )
