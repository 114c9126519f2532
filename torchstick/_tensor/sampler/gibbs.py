"""Stage two: Gibbs sampling of the latent classes, the core and the soft groupings, at fixed ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Gibbs:
    """The state of C chains is the ``(C, N)`` cell of the core that each row belongs to, the first mode slowest."""

    codes: Tensor  # (N, m) of the selected predictors
    labels: Tensor  # (N,)
    levels: list[int]
    ranks: list[int]
    num_classes: int

    def start(self, groups: Tensor, chains: int) -> Tensor:
        """From ``(m, d)`` hard groupings."""
        cells = torch.zeros_like(self.labels)
        for rank, own, codes in zip(self.ranks, groups, self.codes.T, strict=True):
            cells = cells * rank + own[codes]
        return cells.expand(chains, -1)

    def step(self, cells: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor, list[Tensor]]:
        """New cells, after a draw of the ``(C, cells, K)`` core and of each ``(C, levels, rank)`` grouping."""
        stride, groupings = math.prod(self.ranks), []
        core = _dirichlet(cells, self.labels, stride, self.num_classes, generator)
        for levels, rank, codes in zip(self.levels, self.ranks, self.codes.T, strict=True):
            stride //= rank
            classes = cells // stride % rank
            groupings.append(_dirichlet(codes, classes, levels, rank, generator))
            options = (cells - stride * classes)[..., None] + stride * torch.arange(rank, device=cells.device)
            fits = core.flatten(1).gather(1, (options * self.num_classes + self.labels[:, None]).flatten(1))
            shares = (groupings[-1][:, codes] * fits.view_as(options)).cumsum(2)
            noise = torch.rand(*cells.shape, 1, generator=generator, device=cells.device, dtype=shares.dtype)
            cells = cells + stride * ((shares[..., :-1] < noise * shares[..., -1:]).sum(2) - classes)
        return cells, core, groupings


def _dirichlet(given: Tensor, outcome: Tensor, rows: int, size: int, generator: torch.Generator | None) -> Tensor:
    """``(C, rows, size)`` probabilities of an outcome for each ``given`` value, under a Dirichlet(1 / size) prior."""
    keys = given * size + outcome
    counts = keys.new_zeros(len(keys), rows * size).scatter_add_(1, keys, torch.ones_like(keys))
    gammas = torch._standard_gamma(counts.double() + 1 / size, generator)  # the public samplers take no generator
    return F.normalize(gammas.view(-1, rows, size), 1, 2, eps=0)
