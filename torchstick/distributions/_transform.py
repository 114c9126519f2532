"""Stick breaking as a bijection."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from .._tree.structure import StickTree
from ..functional import log_stick_breaking, stick_breaking, stick_logits


class StickBreakingTransform(Transform):
    """K-1 log-odds to a point of the simplex, on any tree, with no offsets and no clamp on the log-odds.

    On every tree the Jacobian's determinant, for the first K-1 coordinates, is the product of all K probabilities.
    A probability that underflows becomes the smallest normal number, so that every result has a density.

    Example:
        >>> StickBreakingTransform().inv(torch.tensor([0.5, 0.25, 0.25]))
        tensor([0., 0.])
    """

    domain = constraints.real_vector
    codomain = constraints.simplex
    bijective = True

    def __init__(self, tree: StickTree | None = None, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.tree = tree

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StickBreakingTransform) and self.tree == other.tree

    def with_cache(self, cache_size: int = 1) -> "StickBreakingTransform":
        return StickBreakingTransform(self.tree, cache_size)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return log_stick_breaking(x, tree=self.tree).sum(-1)

    def forward_shape(self, shape: Any) -> torch.Size:
        return torch.Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size((*shape[:-1], shape[-1] - 1))

    def _call(self, x: Tensor) -> Tensor:
        probs = stick_breaking(x, tree=self.tree)
        return (probs / probs.sum(-1, keepdim=True)).clamp(min=torch.finfo(probs.dtype).tiny)

    def _inverse(self, y: Tensor) -> Tensor:
        return stick_logits(y.log(), tree=self.tree)
