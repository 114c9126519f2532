"""One interface over the bounds.

Like softplus itself, each satisfies B(m, v) = m + B(-m, v). So each is written once, for m <= 0,
where it is small and nothing cancels.
"""

import torch
from torch import Tensor

from .._checks import Data, as_tensor, check_choice, check_masses
from .._runtime import wide_dtype
from . import _mixture, _piecewise, _tangents

_FOR_NEGATIVE_MEAN = {
    "jaakkola_jordan": _tangents.jaakkola_jordan,
    "saul_jordan": _tangents.saul_jordan,
    "bohning": _tangents.bohning,
    "piecewise": _piecewise.expected_spline,
    "quadrature": _mixture.expected_softplus,
}
BOUNDS = tuple(_FOR_NEGATIVE_MEAN)
DEFAULT_BOUND = "piecewise"
# Keeps the square of a mean finite in float32. A masked class has log-odds far beyond it.
LARGEST_MEAN = 1e15


def expected_softplus(mean: Data | float, var: Data | float, bound: str = DEFAULT_BOUND) -> Tensor:
    """An upper bound on E log(1 + exp ν) for ν ~ N(m, v).

    - ``"jaakkola_jordan"``: (m - ξ)/2 + softplus(ξ) at the best tangent point ξ = sqrt(m² + v).
      Exact at v = 0; good near m = 0, loose in the tails.
    - ``"saul_jordan"``: the minimum over a of a²v/2 + softplus(m + (1 - 2a)v/2).
      Exact at v = 0; good in the tails, loose where |m| is small beside v.
    - ``"bohning"``: softplus(m) + v/8. Exact at v = 0; the cheapest and the loosest.
    - ``"piecewise"``: the exact expectation of a quadratic spline that lies above softplus, with an
      exponential tail. Within 3e-4 for every m and v.
    - ``"quadrature"``: no bound, but the value itself to within 3e-6.

    Tangent points are solved inside the call. Every choice is differentiable in m and v, at v = 0 too.

    Args:
        mean: m.
        var: v, finite and non-negative. It broadcasts with ``mean``.
        bound: One of the names above.

    Example:
        >>> [round(expected_softplus(0.0, 25.0, bound).item(), 2) for bound in BOUNDS]
        [2.51, 3.82, 3.82, 2.12, 2.12]
    """
    check_choice("bound", bound, BOUNDS)
    like = next((value for value in (mean, var) if isinstance(value, Tensor)), None)
    m, v = _as_operand("mean", mean, like), _as_operand("var", var, like)
    check_masses("var", v)
    try:
        m, v = torch.broadcast_tensors(m, v)
    except RuntimeError:
        raise ValueError(f"mean and var must broadcast, got {tuple(m.shape)} and {tuple(v.shape)}") from None
    dtype = wide_dtype(torch.promote_types(m.dtype, v.dtype))
    return turn_costs(m.to(dtype), v.to(dtype), bound)[1]


def turn_costs(mean: Tensor, var: Tensor, bound: str) -> tuple[Tensor, Tensor]:
    """Bounds on -E log σ(ν) and -E log σ(-ν): the costs of going left and of going right."""
    positive = mean > 0  # unlike abs and relu, where gives the right derivatives at zero
    shared = _FOR_NEGATIVE_MEAN[bound]((-mean).where(positive, mean).clamp(min=-LARGEST_MEAN), var)
    return shared - mean.masked_fill(positive, 0), shared + mean.where(positive, 0)


def _as_operand(name: str, value: Data | float, like: Tensor | None) -> Tensor:
    device = None if like is None else like.device
    if isinstance(value, int | float):
        return torch.tensor(float(value), dtype=None if like is None else wide_dtype(like.dtype), device=device)
    return as_tensor(name, value, device)
