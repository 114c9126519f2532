"""How many predictors are worth keeping when each one's effect is half that of the one before?

With the first k binary predictors, the squared bias is of order 4^-k and the variance of order 2^k / n. Their sum is
least near k = log2(n) / 3. Soft groupings let a weak predictor in at less than its whole variance.
"""

import argparse
import math

import torch
from torch import Tensor

import torchstick as ts

PREDICTORS = 8
CELLS = torch.cartesian_prod(*[torch.arange(2)] * PREDICTORS)
TRUTH = 0.5 + (CELLS - 0.5) @ 0.5 ** torch.arange(1, PREDICTORS + 1)  # P(y = 1) in each cell


def cell_frequencies(x: Tensor, y: Tensor, kept: int) -> Tensor:
    """For every cell, the share of ones among the rows that agree with it in the first predictors."""
    agrees = (CELLS[:, None, :kept] == x[:, :kept]).all(2).float()
    return (agrees @ y.float() / agrees.sum(1)).nan_to_num(0.5)


def soft_groupings(x: Tensor, y: Tensor, kept: int, quick: bool) -> Tensor:
    """The posterior mean under a prior that all but insists on those predictors."""
    steps, draws = (20, 5) if quick else (100, 100)
    posterior = ts.sample_tensor_posterior(
        x[:, :kept], y, [2] * kept, 2, expected=kept - 1e-12, search_steps=steps, draws=draws, progress=False
    )
    return posterior.probabilities(CELLS[:, :kept])[:, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that the script works")
    quick = parser.parse_args().quick
    torch.manual_seed(0)
    for rows in [64] if quick else [64, 512, 4096]:
        errors = torch.zeros(2, 6)
        for cells in (tables := torch.randint(len(CELLS), (1 if quick else 10, rows))):
            x, y = CELLS[cells], torch.bernoulli(TRUTH[cells]).long()
            for kept in range(1, 7):
                estimates = torch.stack([cell_frequencies(x, y, kept), soft_groupings(x, y, kept, quick)])
                errors[:, kept - 1] += (estimates - TRUTH).square().mean(1) / len(tables)
        print(f"n = {rows}, log2(n) / 3 = {math.log2(rows) / 3:.1f}. 1000 x the mean squared error with 1 to 6 kept:")
        for name, row in zip(["cell frequencies", "soft groupings"], errors, strict=True):
            print(f"  {name:17}", *(f"{1e3 * value:6.2f}" for value in row), f"  best with {row.argmin() + 1}")


if __name__ == "__main__":
    main()
