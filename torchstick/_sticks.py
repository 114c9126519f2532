"""How features become log-odds, for linear and for coupled sticks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ._runtime import wide_dtype, widen
from ._tree.scans import branch_logsumexp, log_branch_sizes
from ._tree.structure import StickTree


def couple(tree: StickTree, scores: Tensor, strength: Tensor) -> Tensor:
    """``(*, K)`` class scores to ``(*, K-1)`` log-odds. At strength 1 these give softmax, on any tree."""
    left, right = branch_logsumexp(tree, scores)
    _, log_size = log_branch_sizes(tree, scores.dtype)
    return left - strength * (right - log_size) - log_size


def score_logits(tree: StickTree, scores: Tensor, intercepts: Tensor | None, strength: Tensor | None) -> Tensor:
    """Log-odds in at least float32, from ``(*, K-1)`` linear scores, or ``(*, K)`` that a ``strength`` couples."""
    scores = widen(scores) if intercepts is None else widen(scores) + intercepts
    return scores if strength is None else couple(tree, scores, strength)


def uniform_logits(tree: StickTree, dtype: torch.dtype, sticks: Tensor | None = None) -> Tensor:
    """The log-odds at which all classes are equally likely."""
    left, right = log_branch_sizes(tree, dtype, sticks)
    return left - right


@dataclass(frozen=True)
class Sticks:
    """The parameters of a tree's sticks, as the kernels and searches take them."""

    tree: StickTree
    weight: Tensor  # (K-1, D) if linear, (K, D) if coupled
    bias: Tensor | None
    strength: Tensor | None = None  # (K-1,) if coupled
    centered: bool = False  # whether linear sticks add their uniform log-odds to the bias

    @property
    def dtype(self) -> torch.dtype:
        """Of log-odds and losses."""
        return wide_dtype(self.weight.dtype)

    @property
    def product_dtype(self) -> torch.dtype:
        """Of the operands of a matrix product. Half precision is for accelerators."""
        return self.dtype if self.weight.is_cpu else self.weight.dtype

    def scores(self, input: Tensor) -> Tensor:
        """The products of ``(*, D)`` features with the weight, before the intercepts."""
        return F.linear(input.to(self.product_dtype), self.weight.to(self.product_dtype))

    def logits(self, input: Tensor) -> Tensor:
        """The log-odds of every stick: ``(*, D)`` to ``(*, K-1)``."""
        return score_logits(self.tree, self.scores(input), self.intercepts(), self.strength)

    def logits_at(self, input: Tensor, sticks: Tensor, sparse: bool = False) -> Tensor:
        """The log-odds of some linear sticks for each row: ``(N, D)`` and ``(N, M)`` to ``(N, M)``."""
        weights = F.embedding(sticks, self.weight, sparse=sparse).to(self.dtype)
        return (weights * input.to(self.dtype)[:, None]).sum(-1) + self.intercepts(sticks, sparse)

    def intercepts(self, sticks: Tensor | None = None, sparse: bool = False) -> Tensor:
        """What is added to the product with each row of the weight, or with the rows ``sticks``."""
        if self.bias is None:
            shape = self.weight.shape[:1] if sticks is None else sticks.shape
            bias = torch.zeros(shape, dtype=self.dtype, device=self.weight.device)
        elif sticks is None:
            bias = self.bias.to(self.dtype)
        else:
            bias = self.bias.gather(0, sticks.flatten(), sparse_grad=sparse).view_as(sticks).to(self.dtype)
        return bias + uniform_logits(self.tree, self.dtype, sticks) if self.centered else bias
