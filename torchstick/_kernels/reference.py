"""The fused loss in plain torch: for any device, any tracing, and derivatives of any order."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._likelihood import path_losses, row_losses
from .._runtime import is_eager_cpu, is_transformed, row_blocks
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
    input = without_padding(input, targets)

    def block(rows: slice) -> Tensor:
        return row_losses(sticks.tree, sticks.logits(input[rows]), targets[rows])

    return in_blocks(block, input, sticks.tree.num_classes)


def losses_by_path(input: Tensor, sticks: Sticks, targets: Targets, sparse: bool) -> Tensor:
    """``(N,)`` losses of linear sticks from the weights on each label's path."""
    input = without_padding(input, targets)

    def block(rows: slice) -> Tensor:
        on_path, turns = paths(sticks.tree, targets.values[rows])
        return path_losses(sticks.logits_at(input[rows], on_path, sparse), turns, targets[rows])

    # A block has three temporaries here, so it can be four times as large.
    return in_blocks(block, input, sticks.tree.depth * input.shape[1] // 4)


def without_padding(input: Tensor, targets: Targets) -> Tensor:
    """Zero the ignored rows, which may hold anything."""
    return input if is_eager_cpu(input) and targets.counted.all() else input.where(targets.counted[:, None], 0)


def in_blocks(block: Callable[[slice], Tensor], input: Tensor, width: int) -> Tensor:
    """Run ``block`` on a few rows of ``width`` values at a time, and recompute each in the backward pass."""
    blocks = row_blocks(input.shape[0], block_values(input.device) // max(width, 1))
    if len(blocks) == 1:
        return block(blocks[0])
    if is_transformed():  # torch.func does not support checkpoints
        return torch.cat([block(rows) for rows in blocks])

    def run(_: Tensor, rows: slice) -> Tensor:  # the tensor tells the checkpoint whose autocast state to restore
        return block(rows)

    return torch.cat([checkpoint(run, input, rows, use_reentrant=False, preserve_rng_state=False) for rows in blocks])
