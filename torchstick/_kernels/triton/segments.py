"""Weighted sums of rows by key, without atomics, and so the same on every run.

The terms are sorted by key and cut into chunks of one size, so the root's thousands of terms cost a program no more
than a leaf's one. A first launch sums the part of each chunk that continues an earlier key. A second sums the keys
that begin in each chunk, and adds those parts to the last of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 64
MOST_COLUMNS = 1024


@torch.library.custom_op("torchstick::sum_segments", mutates_args=["out"])
def sum_segments(rows: Tensor, sources: Tensor, factors: Tensor, keys: Tensor, ends: Tensor, out: Tensor) -> None:
    """Set ``out[key]`` to the sum of ``factors * rows[sources]`` over the terms with that key.

    ``keys`` is sorted, and ``ends`` says where each term's key ends. Keys past the rows of ``out`` are dropped.
    """
    width = rows.shape[1]
    block = min(triton.next_power_of_2(width), MOST_COLUMNS)
    grid = (triton.cdiv(len(keys), CHUNK), triton.cdiv(width, block))
    parts = rows.new_empty((grid[0], width), dtype=torch.float32)
    operands = (rows, *rows.stride(), sources, factors, keys, ends, parts, out, len(keys), len(out), width)
    with torch.cuda.device_of(rows):
        for continued in (True, False):
            _sum_chunk[grid](*operands, CONTINUED=continued, CHUNK=CHUNK, BLOCK=block)


@triton.jit
def _sum_chunk(
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    num_terms: tl.tensor,
    num_keys: tl.tensor,
    width: tl.tensor,
    CONTINUED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    cells = rows + columns * column_stride
    start = chunk * CHUNK
    stop = tl.minimum(start + CHUNK, num_terms)
    term = tl.load(ends + start - 1, start > 0, 0)  # where the first key of this chunk's own begins
    if tl.load(keys + start) < num_keys:
        if CONTINUED:
            part = _sum_terms(cells, row_stride, inside, sources, factors, start, tl.minimum(term, stop))
            tl.store(parts + chunk * width + columns, part, inside)
        else:
            while term < stop:
                key, end = tl.load(keys + term), tl.load(ends + term)
                if key < num_keys:
                    total = _sum_terms(cells, row_stride, inside, sources, factors, term, tl.minimum(end, stop))
                    for later in range(chunk + 1, tl.cdiv(end, CHUNK)):
                        total += tl.load(parts + later * width + columns, inside, 0.0)
                    tl.store(out + key * width + columns, total, inside)
                term = end


@triton.jit
def _sum_terms(
    cells: tl.tensor,
    row_stride: tl.tensor,
    inside: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:
    total = tl.zeros(inside.shape, tl.float32)
    for term in range(start, stop):
        row = tl.load(cells + tl.load(sources + term) * row_stride, inside, 0.0)
        total += tl.load(factors + term) * row.to(tl.float32)
    return total
