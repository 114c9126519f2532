"""Linear sticks on a shallow tree, on the CPU: O(N depth D) work, and no copy of the weights on the paths."""

import torch.nn.functional as F
from torch import Tensor

from .._likelihood import path_losses
from .._sampled_product import SampledProduct
from .._sticks import Sticks
from .._targets import Targets
from .._tree.scans import paths


def losses_by_path(input: Tensor, sticks: Sticks, targets: Targets, sparse: bool) -> Tensor:
    """``(N,)`` losses from the weights on each label's path."""
    on_path, turns = paths(sticks.tree, targets.values)
    live = (turns != 0) & targets.counted[:, None]
    rows, steps = live.nonzero(as_tuple=True)
    columns = on_path[rows, steps]
    weight = sticks.weight
    if sparse or weight.dtype != sticks.dtype:
        # Take each stick's row once, so that its gradient is summed at full precision before it is stored.
        used, columns = columns.unique(return_inverse=True)
        weight = F.embedding(used, weight, sparse=sparse).to(sticks.dtype)
        intercepts = sticks.intercepts(used, sparse).gather(0, columns)
    else:
        intercepts = sticks.intercepts(columns)
    logits = SampledProduct.apply(input.to(sticks.dtype), weight, rows, columns) + intercepts
    return path_losses(logits.new_zeros(live.shape).masked_scatter(live, logits), turns, targets)
