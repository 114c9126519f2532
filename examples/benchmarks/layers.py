"""Torch's output layers behind the head's two calls, so that one loop trains and times them all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Softmax(nn.Linear):
    def forward(self, x: Tensor, target: Tensor | None = None) -> Tensor:
        scores = super().forward(x)
        return scores.log_softmax(-1) if target is None else F.cross_entropy(scores, target)


class ChunkedSoftmax(nn.Linear):
    """The loss alone, by ``F.linear_cross_entropy``, which torch has from 2.13."""

    available = hasattr(nn, "LinearCrossEntropyOptions")

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(x, self.weight, target, linear_bias=self.bias, options=options)


class AdaptiveSoftmax(nn.AdaptiveLogSoftmaxWithLoss):
    """Cut at K/32 and K/4. Classes must be numbered from the most frequent."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes, [max(num_classes // 32, 1), num_classes // 4], head_bias=True)

    def forward(self, x: Tensor, target: Tensor | None = None) -> Tensor:
        return self.log_prob(x) if target is None else super().forward(x, target).loss


def training_step(layer: nn.Module, rows: int, features: int, classes: int, **like: Any) -> Callable[[], None]:
    """Forward and backward on fixed random features and uniform labels. The step frees its gradients."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, features, generator=generator).to(**like).requires_grad_()
    y = torch.randint(classes, (rows,), generator=generator).to(x.device)

    def step() -> None:
        layer(x, y).backward()
        layer.zero_grad()
        x.grad = None

    return step
