"""Fitting the kernels with nothing to tune.

Several small mixtures each leave out a fold of the rows, and are trained in one batch. The rows left out choose the
rank and the step at which to stop, and the result is the average of the mixtures.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from .._tensor.state import starting_grouping
from .kernels import Kernels, Slots
from .scales import quantiles

PER_BAG = 3
RATE, MOST_STEPS, CHECK_EVERY, PATIENCE = 0.03, 1000, 10, 6
BATCH, CHECKED_ROWS = 512, 4096
# The prior's standard deviation of how a component differs, in one cell, from the others there.
CELL_SCALE = 0.5


class Candidate(NamedTuple):
    score: float  # the mean log-density of the rows left out
    kernels: Kernels


def fit_kernels(slots: Slots, y: Tensor, floor: Tensor, components: int, most_rank: int, progress: bool) -> Kernels:
    """Kernels of the best rank among 1, 2, 4, ... and ``most_rank``."""
    ranks = sorted({min(2**power, most_rank) for power in range(most_rank.bit_length() + 1)})
    generator, found = torch.Generator(y.device).manual_seed(0), []
    order = torch.randperm(len(y), generator=generator, device=y.device)
    for rank in tqdm(ranks[:1] if slots.empty.all() else ranks, "ranks", leave=False, disable=not progress):
        bags = _Bags(slots.rows(order), y[order], floor, components, rank, generator)
        found.append(max(bags.train(), key=lambda candidate: candidate.score))
    return max(found, key=lambda candidate: candidate.score).kernels


class _Bags:
    """B mixtures of H tensors. Those of a bag share their cells, and each cell's slope and mean location and scale."""

    def __init__(
        self, slots: Slots, y: Tensor, floor: Tensor, components: int, rank: int, generator: torch.Generator
    ) -> None:
        self.slots, self.y, self.floor, self.generator = slots, y, floor, generator
        (modes, width), bags = slots.levels.shape[1:], components // PER_BAG
        self.left_out = torch.arange(len(y), device=y.device)[:, None] % max(bags, 5) == torch.arange(
            bags, device=y.device
        )

        def noise(*shape: int) -> Tensor:
            return y.new_empty(shape).normal_(generator=generator)

        # Each bag's edges are shifted a little, which smooths the average.
        places = torch.arange(1, rank, device=y.device) + torch.linspace(-0.3, 0.3, bags, device=y.device)[:, None]
        edges = quantiles(slots.values, places.flatten() / rank).view(bags, rank - 1, modes).mT
        middles = quantiles(slots.values, (torch.arange(rank, device=y.device) + 0.5) / rank).T
        self.centres = torch.cartesian_prod(*middles).view(-1, modes)
        spread = quantiles(y[:, None], (torch.arange(PER_BAG, device=y.device) + 0.5) / PER_BAG)
        self.values = {
            "weights": y.new_zeros(bags, PER_BAG),
            "edges": edges.contiguous(),
            "log_width": y.new_full((bags, modes), math.log(0.7 / rank)),
            "grouping": _grouping(slots, y, rank).repeat(bags, 1, 1, 1),
            "component": torch.stack([spread / 2 + noise(bags, PER_BAG, 1) / 10, noise(bags, PER_BAG, 1) / 3 - 0.1]),
            "cell": y.new_zeros(2, bags, 1, rank**modes),
            "both": y.new_zeros(2, bags, PER_BAG, rank**modes),
            "slope": y.new_zeros(bags, rank**modes, modes),
        }

    def train(self) -> Iterator[Candidate]:
        """Ever better candidates, until they stop coming."""
        optimizer = torch.optim.Adam([value.requires_grad_() for value in self.values.values()], RATE, (0.9, 0.99))
        rows, best, waited = len(self.y), -math.inf, 0
        checked = torch.arange(min(rows, CHECKED_ROWS), device=self.y.device)
        for step in range(MOST_STEPS):
            if step % CHECK_EVERY == 0:
                score = float(self._log_densities(checked)[self.left_out[checked]].mean())
                best, waited = (score, 0) if score > best + 1e-4 else (best, waited + 1)
                if waited == 0 or step == 0:
                    yield Candidate(score, self._kernels())
                if waited > PATIENCE:
                    return
            batch = torch.arange(step * BATCH, step * BATCH + min(BATCH, rows), device=self.y.device) % rows
            with torch.enable_grad():
                optimizer.zero_grad()
                fit = self._log_densities(batch).masked_fill(self.left_out[batch], 0).sum() / len(batch)
                (self._penalty() / rows - fit).backward()
            optimizer.step()

    def _kernels(self) -> Kernels:
        values = self.values
        loc, log_scale = values["component"] + values["cell"] + CELL_SCALE * values["both"]
        loc = loc - (values["slope"] * self.centres).sum(2)[:, None]
        edges, log_width, grouping, slope = (
            values[name].repeat_interleave(PER_BAG, 0) for name in ("edges", "log_width", "grouping", "slope")
        )
        log_weights = values["weights"].log_softmax(1).flatten() - math.log(len(loc))
        return Kernels(log_weights, edges, log_width, grouping, loc.flatten(0, 1), slope, log_scale.flatten(0, 1))

    def _log_densities(self, rows: Tensor) -> Tensor:
        """``(rows, B)``."""
        terms, bags = (
            self._kernels().mixture(self.slots.rows(rows), self.floor).log_terms(self.y[rows]),
            self.left_out.shape[1],
        )
        return terms.view(len(rows), bags, -1).logsumexp(2) + math.log(bags)

    def _penalty(self) -> Tensor:
        values = self.values
        return (
            values["both"].square().sum() + (values["cell"].square().sum() + values["slope"].square().sum() / 4) / 4
        ) / 2


def _grouping(slots: Slots, y: Tensor, rank: int) -> Tensor:
    """``(M, d, R)`` logits that put levels with similar mean responses together, and spread them over the classes."""
    counts = slots.levels.sum(0)
    means = torch.einsum("n,nmd->md", y, slots.levels) / counts
    places = (
        means.nan_to_num(math.inf).argsort(1).argsort(1)
        * counts.shape[1]
        // (counts > 0).sum(1, keepdim=True).clamp(min=1)
    )
    logits = starting_grouping(counts.shape[1], rank, y.device).to(y)
    return F.embedding(places.clamp(max=len(logits) - 1), logits) * (counts > 0)[..., None]


def widened(kernels: Kernels, modes: int, rank: int) -> Kernels:
    """The same density with more slots, which stay empty, and more latent classes, which no row reaches."""
    _, used, _, low = kernels.grouping.shape
    index = torch.arange(rank, device=kernels.loc.device).clamp(max=low - 1)
    cells = torch.zeros_like(index[:1])
    for mode in range(modes):
        cells = (cells[:, None] * low + index).flatten() if mode < used else cells.repeat_interleave(rank)
    extra = modes - used
    return Kernels(
        kernels.log_weights,
        F.pad(kernels.edges, (0, rank - low, 0, extra), value=1e3),
        F.pad(kernels.log_width, (0, extra)),
        F.pad(kernels.grouping, (0, rank - low, 0, 0, 0, extra), value=-30),
        kernels.loc[:, cells],
        F.pad(kernels.slope[:, cells], (0, extra)),
        kernels.log_scale[:, cells],
    )
