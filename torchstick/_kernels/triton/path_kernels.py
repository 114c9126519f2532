"""Kernels that read only the weights on each row's path."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementary import turn_costs, turn_shares

MOST_FEATURES = 2048


@torch.library.custom_op("torchstick::walk_paths", mutates_args=["losses", "on_path", "slopes"])
def walk_paths(
    input: Tensor,
    weight: Tensor,
    intercepts: Tensor,
    parent: Tensor,
    turn: Tensor,
    leaves: Tensor,
    losses: Tensor,
    on_path: Tensor,
    slopes: Tensor,
) -> None:
    """Climb from each row's leaf to the root, noting each stick and the loss's derivative in its log-odds.

    The slots that a short path does not use keep their values.
    """
    operands = (input, *input.stride(), weight, *weight.stride(), intercepts, parent, turn, leaves)
    with torch.cuda.device_of(input):
        _walk[(len(input),)](*operands, losses, on_path, slopes, input.shape[1], slopes.shape[1], BLOCK=_block(input))


@torch.library.custom_op("torchstick::sum_paths", mutates_args=["out"])
def sum_paths(weight: Tensor, on_path: Tensor, slopes: Tensor, out: Tensor) -> None:
    """Set each row of ``out`` to its ``slopes @ weight[on_path]``, leaving out the sticks past the last."""
    block = _block(weight)
    grid = (len(out), triton.cdiv(out.shape[1], block))
    with torch.cuda.device_of(weight):
        _sum[grid](weight, *weight.stride(), on_path, slopes, out, *weight.shape, slopes.shape[1], BLOCK=block)


def _block(rows: Tensor) -> int:
    return min(triton.next_power_of_2(rows.shape[1]), MOST_FEATURES)


@triton.jit
def _walk(
    input: tl.tensor,
    row_stride: tl.tensor,
    input_stride: tl.tensor,
    weight: tl.tensor,
    stick_stride: tl.tensor,
    weight_stride: tl.tensor,
    intercepts: tl.tensor,
    parent: tl.tensor,
    turn: tl.tensor,
    leaves: tl.tensor,
    losses: tl.tensor,
    on_path: tl.tensor,
    slopes: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    node, slot, loss = tl.load(leaves + row), row * depth, tl.zeros((), tl.float32)
    while node != 0:
        stick = tl.load(parent + node)
        products = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, features, BLOCK):
            columns = start + tl.arange(0, BLOCK).to(tl.int64)
            x = tl.load(input + row * row_stride + columns * input_stride, columns < features, 0.0)
            w = tl.load(weight + stick * stick_stride + columns * weight_stride, columns < features, 0.0)
            products += x.to(tl.float32) * w.to(tl.float32)
        sign = tl.load(turn + node).to(tl.float32)
        logit = sign * (tl.sum(products, 0) + tl.load(intercepts + stick))  # of the turn that was taken
        cost, _ = turn_costs(logit)
        _, missed = turn_shares(logit)
        tl.store(on_path + slot, stick)
        tl.store(slopes + slot, -sign * missed)
        node, slot, loss = stick, slot + 1, loss + cost
    tl.store(losses + row, loss)


@triton.jit
def _sum(
    weight: tl.tensor,
    stick_stride: tl.tensor,
    weight_stride: tl.tensor,
    on_path: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    num_sticks: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for level in range(depth):
        stick = tl.load(on_path + row * depth + level).to(tl.int64)
        w = tl.load(
            weight + stick * stick_stride + columns * weight_stride, (columns < features) & (stick < num_sticks), 0.0
        )
        total += tl.load(slopes + row * depth + level) * w.to(tl.float32)
    tl.store(out + row * features + columns, total, columns < features)
