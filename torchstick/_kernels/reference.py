"""The fused loss in plain torch: for any device, any tracing, and derivatives of any order."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._likelihood import path_losses, row_losses
from .._runtime import is_transformed, row_blocks
from .._sticks import Sticks
from .._targets import Targets
from .._tree.scans import paths

# Autograd keeps a dozen or more temporaries of a block's size. An accelerator needs large blocks to stay busy.
CPU_BLOCK_VALUES = 2**20
ACCELERATOR_BLOCK_VALUES = 2**25


def block_values(device: torch.device) -> int:
    return CPU_BLOCK_VALUES if device.type == "cpu" else ACCELERATOR_BLOCK_VALUES


def losses(input: Tensor, sticks: Sticks, targets: Targets) -> Tensor:
    """``(N,)`` losses from the log-odds of every stick."""

    def block(input: Tensor, targets: Targets) -> Tensor:
        return row_losses(sticks.tree, sticks.logits(input), targets)

    return _in_blocks(block, input, targets, sticks.tree.num_classes)


def losses_by_path(input: Tensor, sticks: Sticks, targets: Targets, sparse: bool) -> Tensor:
    """``(N,)`` losses of linear sticks from the weights on each label's path."""

    def block(input: Tensor, targets: Targets) -> Tensor:
        on_path, turns = paths(sticks.tree, targets.values)
        return path_losses(sticks.logits_at(input, on_path, sparse), turns, targets)

    # A block has three temporaries here, so it can be four times as large.
    return _in_blocks(block, input, targets, max(sticks.tree.depth * input.shape[1] // 4, 1))


def _in_blocks(block: Callable[[Tensor, Targets], Tensor], input: Tensor, targets: Targets, width: int) -> Tensor:
    """Run ``block`` on a few rows at a time, and recompute each in the backward pass."""
    input = input.where(targets.counted[:, None], 0)  # padding may hold anything
    blocks = row_blocks(input.shape[0], block_values(input.device) // width)
    if len(blocks) == 1:
        return block(input, targets)
    if is_transformed():  # torch.func does not support checkpoints
        return torch.cat([block(input[rows], targets[rows]) for rows in blocks])

    def run(input: Tensor, rows: slice) -> Tensor:
        return block(input[rows], targets[rows])

    return torch.cat([checkpoint(run, input, rows, use_reentrant=False, preserve_rng_state=False) for rows in blocks])
