"""What every head offers on top of its log-probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._checks import check_size, check_values
from ._tree.module import TreeModule
from ._tree.structure import StickTree
from .distributions import StickBreakingCategorical
from .functional import stick_logits


class OutputLayer(TreeModule):
    """A layer from ``(*, D)`` features to ``(*, K)`` log-probabilities."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool,
        tree: StickTree | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(tree, check_size("num_classes", num_classes), device)
        if not isinstance(bias, int):
            raise TypeError(f"bias must be True or False, got {bias!r}")
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating dtype, got {dtype}")
        self.in_features = check_size("in_features", in_features)

    def distribution(self, x: Tensor) -> StickBreakingCategorical:
        """The distribution over classes, with batch shape ``(*)``."""
        return StickBreakingCategorical(self._stick_logits(x), self.tree)

    def predict(self, x: Tensor) -> Tensor:
        """``(*)``, the likeliest class. See :meth:`topk`."""
        return self.topk(x, 1)[1].squeeze(-1)

    @torch.no_grad()
    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The ``k`` likeliest classes, best first: ``(*, k)`` log-probabilities, without gradients, and classes."""
        if check_size("k", k) > self.num_classes:
            raise ValueError(f"k must be at most num_classes={self.num_classes}, got {k}")
        return torch.return_types.topk(self._top(x, k))

    @torch.no_grad()
    def sample(
        self, x: Tensor, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """``(*sample_shape, *)`` random classes."""
        draws = count_draws(sample_shape)
        classes = self._draw(x, max(draws, 1), generator)
        return classes[..., :draws].movedim(-1, 0).reshape((*sample_shape, *classes.shape[:-1]))

    def _stick_logits(self, x: Tensor) -> Tensor:
        return stick_logits(self.forward(x), tree=self.tree)

    def _top(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, classes = self._defined_log_probs(x).topk(k)
        return values, classes

    def _draw(self, x: Tensor, draws: int, generator: torch.Generator | None) -> Tensor:
        """``(*, draws)`` classes."""
        probs = self._defined_log_probs(x).exp()
        classes = torch.multinomial(probs.reshape(-1, self.num_classes), draws, True, generator=generator)
        return classes.view(*probs.shape[:-1], draws)

    def _defined_log_probs(self, x: Tensor) -> Tensor:
        log_probs = self.forward(x)
        check_values("x", log_probs, ~log_probs.isnan(), "finite")
        return log_probs


def count_draws(sample_shape: Sequence[int]) -> int:
    if not isinstance(sample_shape, Sequence):
        raise TypeError(f"sample_shape must be a sequence of integers, got {sample_shape!r}")
    return math.prod([check_size("sample_shape", size, minimum=0) for size in sample_shape])
