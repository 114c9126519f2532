"""Dense sticks on the CPU, a block of rows at a time.

Each block's gradient is taken while its scores are at hand, so the loss costs three matrix products,
like softmax, where recomputing the block in the backward pass would cost four.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import row_blocks
from .._sticks import Sticks
from .._targets import Targets
from .._tree.structure import StickTree
from . import reference, tiles

# Scores per matrix product, and per tile of the elementwise work, which should stay in cache.
BLOCK_VALUES = 2**23
TILE_VALUES = 2**18


def losses(input: Tensor, sticks: Sticks, targets: Targets) -> Tensor:
    """The ``(N,)`` losses for the reduction ``"none"``, and otherwise their sum."""
    operands = (input.to(sticks.dtype), sticks.weight.to(sticks.dtype), sticks.intercepts(), sticks.strength)
    return _Streamed.apply(*operands, sticks.tree, targets, torch.is_grad_enabled())


class _Streamed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.tree, ctx.targets, differentiated = arguments
        ctx.save_for_backward(*operands)
        # A sum's gradient is known now up to a factor. An unreduced loss has to wait for one factor a row.
        summed = ctx.targets.reduction != "none"
        wanted = [summed and differentiated and needed for needed in ctx.needs_input_grad[:4]]
        losses, grads = _sweep(operands, ctx.tree, ctx.targets, wanted)
        ctx.grads = grads if any(wanted) else None
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        operands, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        grads, ctx.grads = ctx.grads, None  # given away, so a second backward pass sweeps again
        if torch.is_grad_enabled():
            grads = _differentiable_grads(operands, ctx.tree, ctx.targets, wanted, upstream)
        elif grads is None:
            _, grads = _sweep(operands, ctx.tree, ctx.targets, wanted, upstream.expand(len(operands[0])))
        else:
            grads = [None if grad is None else grad.mul_(upstream) for grad in grads]
        return *grads, None, None, None


@torch.autocast("cpu", enabled=False)
def _sweep(
    operands: Sequence[Any], tree: StickTree, targets: Targets, wanted: Sequence[bool], upstream: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Row losses, and the wanted gradients of their sum, or of their product with ``upstream``."""
    input, weight, bias, strength = operands
    grads = [torch.zeros_like(operand) if want else None for operand, want in zip(operands, wanted, strict=True)]
    grad_input, grad_weight, grad_bias, grad_strength = grads
    losses = input.new_zeros(len(input))
    counted, reach = _rows_by_reach(tree, targets)
    # Fewer rows than a quarter of the features would leave the products waiting for the weight to load.
    block_rows = max(BLOCK_VALUES // len(weight), weight.shape[1] // 4, 1)
    if strength is None and tree.is_chain and targets.is_one_path:
        block_rows = min(block_rows, max(len(counted) // 8, TILE_VALUES // len(weight), 128))
    scratch = input.new_empty(min(block_rows, len(counted)) * len(weight))

    for block in row_blocks(len(counted), block_rows) if len(counted) else []:
        rows, features = counted[block], input.index_select(0, counted[block])
        width = int(reach[block][-1]) if strength is None else len(weight)
        scores = torch.mm(features, weight[:width].T, out=scratch[: len(rows) * width].view(-1, width))
        for tile in row_blocks(len(rows), TILE_VALUES // width):
            tile_rows = rows[tile]
            losses[tile_rows] = tiles.loss_and_gradient_(
                scores[tile].add_(bias[:width]),
                strength,
                tree,
                targets[tile_rows],
                None if upstream is None else upstream[tile_rows, None],
                grad_strength,
            )
            if grad_bias is not None:
                grad_bias[:width] += scores[tile].sum(0)
        if grad_input is not None:
            grad_input.index_copy_(0, rows, scores @ weight[:width])
        if grad_weight is not None:
            grad_weight[:width].addmm_(scores.T, features)
    return losses, grads


def _rows_by_reach(tree: StickTree, targets: Targets) -> tuple[Tensor, Tensor]:
    """The rows that count, sorted by how many sticks they need, and those numbers."""
    counted = targets.counted.nonzero()[:, 0]
    if not (tree.is_chain and targets.is_one_path):
        return counted, torch.full_like(counted, tree.num_sticks)
    reach, by_reach = (tree._position[targets.values[counted]] + 1).clamp(max=tree.num_sticks).sort(stable=True)
    return counted[by_reach], reach


@torch.autocast("cpu", enabled=False)
def _differentiable_grads(
    operands: Sequence[Any], tree: StickTree, targets: Targets, wanted: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    # Fresh views make these partial derivatives even where one operand was computed from another.
    input, *parameters = operands = [None if operand is None else operand.view_as(operand) for operand in operands]
    losses = reference.losses(input, Sticks(tree, *parameters), targets)
    sources = [operand for operand, want in zip(operands, wanted, strict=True) if want]
    grads = iter(torch.autograd.grad(losses, sources, upstream.expand_as(losses), create_graph=True))
    return [next(grads) if want else None for want in wanted]
