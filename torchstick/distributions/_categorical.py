"""One draw of a class."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from .._checks import as_floats
from .._tree.structure import StickTree
from ..functional import log_stick_breaking


class StickBreakingCategorical(Categorical):
    """The categorical distribution that K-1 log-odds give on a tree.

    It is a ``Categorical`` in every respect, KL divergences included. So its attribute ``logits``
    holds the K log-probabilities; the log-odds it was built from are ``stick_logits``.

    Args:
        logits: ``(*, K-1)`` log-odds.
        tree: The tree of sticks, by default the chain ``0..K-1``.

    Example:
        >>> StickBreakingCategorical(torch.zeros(2)).probs
        tensor([0.5000, 0.2500, 0.2500])
    """

    def __init__(self, logits: Tensor, tree: StickTree | None = None, validate_args: bool | None = None) -> None:
        self.stick_logits = as_floats("logits", logits)
        self.tree = tree
        super().__init__(logits=log_stick_breaking(self.stick_logits, tree=tree), validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "StickBreakingCategorical":
        new = self._get_checked_instance(StickBreakingCategorical, _instance)
        new.stick_logits = self.stick_logits.expand(*torch.Size(batch_shape), -1)
        new.tree = self.tree
        return super().expand(batch_shape, new)
