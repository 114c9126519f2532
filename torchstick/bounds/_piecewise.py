"""A piecewise quadratic bound, after Marlin, Khan and Murphy (2011).

Ours is a convex spline with a continuous slope, so its curvature gives a valid precision:

    f(x) = FLOOR + Σ_j JUMPS_j [relu(x + KNOTS_j)² - relu(x - KNOTS_j)²] / 2 >= softplus(x).

examples/fit_tables.py fits the table.
"""

import torch
from torch import Tensor

from ._normal import cdf, pdf

KNOTS = (0.567369, 1.068593, 1.54736, 2.042104, 2.581533, 3.199293, 3.945743, 4.913806, 6.319852, 8.859509)
JUMPS = (
    0.0339267,
    0.04478701,
    0.04524588,
    0.04011067,
    0.03214657,
    0.02330241,
    0.01496566,
    0.00807541,
    0.00317309,
    0.00052445,
)
FLOOR = 0.0001711
# The gap lies between 1.0e-06 and 1.72e-04.


def expected_spline(mean: Tensor, var: Tensor) -> Tensor:
    """E f(ν), from E relu(ν - t)² = ((m - t)² + v) Φ(z) + (m - t) s φ(z), with s² = v and z = (m - t)/s.

    The terms grow as v and their sum only as s, hence float64.
    """
    dtype, mean, var = mean.dtype, mean.double(), var.double()
    knots, jumps = mean.new_tensor([KNOTS, JUMPS])
    jumps = jumps / (2 * knots @ jumps)  # a final slope of exactly 1
    knots, jumps = torch.cat([-knots, knots]), torch.cat([jumps, -jumps])
    powers = torch.stack([jumps, jumps * knots, jumps * knots.square()], 1)
    std = (var + 1e-30).sqrt()
    z = (mean[..., None] - knots) / std[..., None]
    (a, b, c), (d, e) = (cdf(z) @ powers).unbind(-1), (pdf(z) @ powers[:, :2]).unbind(-1)
    return (FLOOR + ((mean.square() + var) * a - 2 * mean * b + c + std * (mean * d - e)) / 2).to(dtype)
