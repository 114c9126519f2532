"""The Gaussian posterior that quadratic bounds give, solved in whichever space is smaller.

Weights u have the prior N(0, I). Each context row z adds the site h u·z - ω (u·z)²/2 to each stick's log-density, so
the precision is Λ = I + Zᵀ Ω Z and the mean Λ⁻¹ Zᵀ h. With fewer rows than inputs, Woodbury's identity puts
A = I + Ω^½ Z Zᵀ Ω^½ in the place of Λ. The two have one determinant.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._bayes.gaussian import Gaussian


@dataclass(frozen=True)
class Sites:
    inputs: Tensor  # (B, n, F) Z
    slope: Tensor  # (B, S, n) h
    curvature: Tensor  # (B, S, n) ω
    root: Tensor | None  # (B, S, n, 1) Ω^½, in the space of the rows
    factor: Tensor  # (B, S, n, n) or (B, S, F, F), the Cholesky factor of A or of Λ
    mean: Tensor  # (B, S, F)

    @classmethod
    def solve(cls, inputs: Tensor, slope: Tensor, curvature: Tensor) -> Sites:
        if inputs.shape[1] >= inputs.shape[2]:
            factor = _cholesky_of_identity_plus(outer_products(inputs, curvature))
            return cls(inputs, slope, curvature, None, factor, _solve(factor, (slope @ inputs)[..., None])[..., 0])
        gram, root = inputs @ inputs.mT, (curvature + 1e-12).sqrt()[..., None]
        factor = _cholesky_of_identity_plus(root * gram[:, None] * root.mT)
        by_row = slope - (root * _solve(factor, root * (slope @ gram)[..., None]))[..., 0]
        return cls(inputs, slope, curvature, root, factor, by_row @ inputs)

    def moments(self, inputs: Tensor) -> Gaussian:
        """``(B, S, Q)`` moments of u·z for ``(B, Q, F)`` inputs."""
        columns = inputs.mT[:, None] if self.root is None else self.root * (self.inputs @ inputs.mT)[:, None]
        squares = torch.linalg.solve_triangular(self.factor, columns, upper=False).square().sum(2)
        var = squares if self.root is None else (inputs.square().sum(2)[:, None] - squares).clamp(min=0)
        return Gaussian(self.mean @ inputs.mT, var)

    def kl(self, own_var: Tensor) -> Tensor:
        """``(B,)`` from the variances at the context's rows, by tr Λ⁻¹ - F = -Σ ω v."""
        log_root = self.factor.diagonal(dim1=2, dim2=3).log().sum((1, 2))
        return log_root + (self.mean.square().sum((1, 2)) - (self.curvature * own_var).sum((1, 2))) / 2


def ridge_solve(rows: Tensor, vectors: Tensor) -> Tensor:
    """``vectors (I + rowsᵀ rows)⁻¹`` for ``(B, n, D)`` rows and ``(B, K, D)`` vectors."""
    if rows.shape[1] >= rows.shape[2]:
        return _solve(_cholesky_of_identity_plus(rows.mT @ rows), vectors.mT).mT
    return vectors - _solve(_cholesky_of_identity_plus(rows @ rows.mT), rows @ vectors.mT).mT @ rows


def outer_products(inputs: Tensor, curvature: Tensor) -> Tensor:
    """``(B, S, F, F)``, Zᵀ Ω Z."""
    return inputs.mT[:, None] @ (curvature[..., None] * inputs[:, None])


def _cholesky_of_identity_plus(matrices: Tensor) -> Tensor:
    """The last term keeps repeated rows with large counts from burying the identity under rounding error."""
    padding = 1 + 16 * torch.finfo(matrices.dtype).eps * matrices.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky_ex(matrices + padding.diag_embed()).L


def _solve(factor: Tensor, columns: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)
