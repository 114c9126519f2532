"""Kernels for integrals over a Gaussian log-odds. Each sums over a small table, which plain torch must expand.

``bounds/_piecewise.py`` and ``bounds/_mixture.py`` derive the formulas.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementary import log1p

BLOCK = 512
ROOT_PI = tl.constexpr(math.sqrt(math.pi))
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@torch.library.custom_op("torchstick::integrate_spline", mutates_args=["out"])
def integrate_spline(mean: Tensor, var: Tensor, table: Tensor, out: Tensor) -> None:
    """Fill ``out`` with the spline's expectation less its floor, and its derivatives in the mean and the variance.

    A row of the float64 ``table`` is a knot t, and its coefficient times 1, t and t².
    """
    _launch(_spline, mean, var, table, out)


@torch.library.custom_op("torchstick::integrate_mixture", mutates_args=["out"])
def integrate_mixture(mean: Tensor, var: Tensor, table: Tensor, out: Tensor) -> None:
    """Fill ``out`` with log E σ(ν), log E σ(-ν) and E h(σ(ν)). A row of ``table`` is a share and a scale."""
    _launch(_mixture, mean, var, table, out)


def _launch(kernel: triton.JITFunction, mean: Tensor, var: Tensor, table: Tensor, out: Tensor) -> None:
    size = mean.numel()
    with torch.cuda.device_of(mean):
        kernel[(triton.cdiv(size, BLOCK),)](mean.contiguous(), var.contiguous(), table, *out, size, len(table), BLOCK)


@triton.jit
def _spline(
    means: tl.tensor,
    variances: tl.tensor,
    table: tl.tensor,
    value: tl.tensor,
    by_mean: tl.tensor,
    by_var: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mean = tl.load(means + at, at < size, 0.0).to(tl.float64)
    var = tl.load(variances + at, at < size, 0.0).to(tl.float64)
    width = tl.sqrt(2 * var + 1e-30)
    zero = tl.zeros((BLOCK,), tl.float64)
    a, b, c, d, e = zero, zero, zero, zero, zero
    for row in range(ROWS):
        knot, power = tl.load(table + 4 * row), tl.load(table + 4 * row + 1)
        scaled = (mean - knot) / width
        above, density = power * (1 + tl.erf(scaled)), power * tl.exp(-scaled * scaled) * width / ROOT_PI
        a, b, c, d, e = a + above, b + above * knot, c + above * knot * knot, d + density, e + density * knot
    slope = mean * a - b + d
    tl.store(value + at, (mean * (slope - b) + var * a + c - e) / 2, at < size)
    tl.store(by_mean + at, slope, at < size)
    tl.store(by_var + at, a / 2, at < size)


@triton.jit
def _mixture(
    means: tl.tensor,
    variances: tl.tensor,
    table: tl.tensor,
    log_left: tl.tensor,
    log_right: tl.tensor,
    entropies: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mean, var = tl.load(means + at, at < size, 0.0), tl.load(variances + at, at < size, 0.0)
    low = -tl.abs(mean)
    tilt = tl.minimum(low + var / 2, 0.0)
    share, entropy = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in tl.static_range(ROWS):
        weight, scale = tl.load(table + 2 * row), tl.load(table + 2 * row + 1)
        reciprocal = 1 / tl.sqrt(2 * (scale * scale + var))
        share += weight * _erfc((2 * tilt - low) * reciprocal) / 2
        entropy += weight * scale * scale * reciprocal * tl.exp(-(low * reciprocal) * (low * reciprocal))
    lesser = tl.log(tl.where(share < TINY, TINY, share)) + tilt
    greater = log1p(-tl.exp(lesser))
    tl.store(log_left + at, tl.where(mean > 0, greater, lesser), at < size)
    tl.store(log_right + at, tl.where(mean > 0, lesser, greater), at < size)
    tl.store(entropies + at, entropy / ROOT_PI, at < size)


@triton.jit
def _erfc(x: tl.tensor) -> tl.tensor:
    """Triton's own language has only erf, so the tail comes from Laplace's continued fraction."""
    far = tl.maximum(x, 1.5)
    fraction = far
    for term in tl.static_range(16):
        fraction = far + (16 - term) / 2 / fraction
    return tl.where(x >= 1.5, tl.exp(-far * far) / (ROOT_PI * fraction), 1 - tl.erf(x))
