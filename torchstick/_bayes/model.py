"""The state of a Bayesian head as one immutable value, and the moments of its log-odds."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._tree.scans import branch_logsumexp
from .._tree.structure import StickTree
from .prior import Prior, stick_prior
from .weights import GaussianWeights, with_ones


@dataclass(frozen=True)
class BayesianSticks:
    """ν_i = offset_i(x) + w_i·(x - centre) + b_i, with Gaussian (w_i, b_i). All tensors have one wide dtype."""

    tree: StickTree
    weights: GaussianWeights
    prior_log_scale: Tensor
    centre: Tensor | None  # (D,), or None without biases
    score_weight: Tensor | None  # (K, D) if coupled
    score_bias: Tensor | None

    @property
    def in_features(self) -> int:
        return self.weights.mean.shape[1] - (self.centre is not None)

    @property
    def sticks(self) -> str:
        return "linear" if self.score_weight is None else "coupled"

    @property
    def values_per_row(self) -> int:
        """Roughly, in the largest temporary of :meth:`moments`."""
        return self.tree.num_classes * (max(self.in_features // 16, 1) if self.weights.is_full else 1)

    def prior(self) -> Prior:
        return stick_prior(self.tree, self.sticks, self.in_features, self.centre is not None, self.prior_log_scale)

    def kl(self) -> Tensor:
        return self.prior().kl(self.weights).sum()

    def scores(self, features: Tensor) -> Tensor:
        assert self.score_weight is not None
        return F.linear(features, self.score_weight, self.score_bias)

    def offsets(self, features: Tensor) -> Tensor:
        """``(*, K-1)``, the log-odds of softmax, for coupled sticks."""
        left, right = branch_logsumexp(self.tree, self.scores(features))
        return left - right

    def moments(self, features: Tensor, feature_var: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """``(N, K-1)`` means and variances of the log-odds."""
        padded_var = feature_var if feature_var is None or self.centre is None else F.pad(feature_var, (0, 1))
        mean, var = self.weights.moments(with_ones(features, self.centre), padded_var)
        if self.score_weight is None:
            return mean, var
        if feature_var is not None:
            var = var + self._offset_variances(features, F.linear(feature_var, self.score_weight.square()))
        return mean + self.offsets(features), var

    def _offset_variances(self, features: Tensor, score_var: Tensor) -> Tensor:
        """To first order, with independent scores: a logsumexp has the variance Σ p_k² var_k."""
        scores = self.scores(features)
        log_terms = 2 * scores + score_var.clamp(min=torch.finfo(scores.dtype).tiny).log()
        sides = zip(branch_logsumexp(self.tree, log_terms), branch_logsumexp(self.tree, scores), strict=True)
        # A masked class has no terms, and both logarithms are then at their common floor.
        left, right = ((terms - 2 * total).where(terms > -1e29, -torch.inf).exp() for terms, total in sides)
        return left + right
