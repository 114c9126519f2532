"""Linear sticks on several trees, as one layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._checks import Data, as_features, check_saved, check_size
from ._head import StickBreakingHead
from ._kernels.reference import in_blocks, without_padding
from ._likelihood import charge
from ._output_layer import OutputLayer
from ._targets import read_targets
from ._tree.structure import StickTree, check_tree


class StickBreakingEnsemble(OutputLayer):
    """The normalised geometric mean of linear heads on different trees, which depends little on any one order.

    Args:
        in_features: D.
        num_classes: K.
        bias: Whether the sticks have biases.
        trees: The trees, or how many chains to make. Those come in pairs, a fixed shuffle of the classes and its
            reverse, so that each class is early as often as it is late.

    Attributes:
        members: One :class:`StickBreakingHead` for each tree.

    Shape:
        ``(*, D)`` to ``(*, K)``, in at least float32. A row costs O(K D) for each tree.

    Example:
        >>> StickBreakingEnsemble(16, 10)(torch.randn(4, 16)).shape
        torch.Size([4, 10])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        *,
        trees: int | Sequence[StickTree] = 4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, num_classes, bias, None, device, dtype)
        if not isinstance(trees, Sequence):
            trees = [StickTree.chain(num_classes, order) for order in shuffles(num_classes, check_size("trees", trees))]
        check_size("the number of trees", len(trees))
        self.members = nn.ModuleList(
            StickBreakingHead(in_features, num_classes, bias, tree=check_tree(tree), device=device, dtype=dtype)
            for tree in trees
        )

    def forward(
        self,
        x: Tensor,
        target: Data | None = None,
        weight: Data | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """``(*, K)`` log-probabilities; or, given a ``target``, their cross-entropy with it.

        The options are those of :class:`StickBreakingHead`.
        """
        x = as_features("x", x, next(self.parameters()))
        if target is None:
            return self._log_probs(x)
        targets = read_targets(
            target, x.shape[:-1], self.tree.to(x.device), weight, ignore_index, reduction, label_smoothing
        )
        rows = without_padding(x.reshape(-1, self.in_features), targets)

        def losses(block: slice) -> Tensor:
            log_probs = self._log_probs(rows[block])
            return charge(targets[block].class_mass(self.num_classes, log_probs.dtype), -log_probs)

        return targets.reduce(in_blocks(losses, rows, len(self.members) * self.num_classes))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = sum(key.startswith(prefix + "members.") and key.endswith(".weight") for key in state_dict)
        if saved not in (0, len(self.members)):
            raise RuntimeError(
                f"cannot load StickBreakingEnsemble: the saved one has {saved} trees, not {len(self.members)}"
            )
        check_saved(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _log_probs(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members]).mean(0).log_softmax(-1)


def shuffles(num_classes: int, count: int) -> list[Tensor]:
    """Orders of the classes, each second one the reverse of the one before. They are the same in every process."""
    generator = torch.Generator().manual_seed(0)
    orders = [torch.randperm(num_classes, generator=generator, device="cpu") for _ in range(0, count, 2)]
    return [each for order in orders for each in (order, order.flip(0))][:count]
