"""Fit the two tables of torchstick.bounds, and print them as they stand in its source."""

import argparse

import numpy as np
from scipy.optimize import least_squares, minimize
from scipy.special import expit, ndtr

# Keeps the spline above softplus between grid points, and after rounding to float32.
MARGIN = 1e-6


def spline_gap(x: np.ndarray, knots: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    """The spline without its floor, minus softplus, at x <= 0. Symmetry gives the other half."""
    return np.maximum(x[:, None] + knots, 0) ** 2 @ jumps / (4 * knots @ jumps) - np.logaddexp(0, x)


def fit_spline(size: int) -> None:
    """Minimise the spread of the gap, then lift the spline by the gap's lowest value."""
    x = np.concatenate([[-40], np.linspace(-14, 0, 700)])
    knots = -3.3 * np.log(np.linspace(0.86, 0.075, size))
    middles = np.concatenate([[0], (knots[1:] + knots[:-1]) / 2, [np.inf]])
    jumps = -np.diff(expit(middles) * expit(-middles))

    def slack(unknowns: np.ndarray) -> np.ndarray:
        gap = 1e3 * spline_gap(x, unknowns[:size], np.exp(unknowns[size:-2]))
        return np.concatenate([gap - unknowns[-2], unknowns[-1] - gap])

    start = np.concatenate([knots, np.log(jumps), [-10, 10]])
    best = minimize(
        lambda unknowns: unknowns[-1] - unknowns[-2],
        start,
        method="SLSQP",
        bounds=[(value - 1, value + 1) for value in start[:-2]] + [(None, None)] * 2,
        constraints={"type": "ineq", "fun": slack},
        options={"maxiter": 500, "ftol": 1e-9},
    ).x
    knots, jumps = best[:size].round(6), np.exp(best[size:-2])
    jumps = (jumps / (2 * knots @ jumps)).round(8)
    gap = spline_gap(np.linspace(-40, 0, 400_001), knots, jumps)
    floor = round(MARGIN - gap.min(), 8)
    print(f"KNOTS = {tuple(knots.tolist())}\nJUMPS = {tuple(jumps.tolist())}\nFLOOR = {floor}")
    print(f"# The gap lies between {floor + gap.min():.1e} and {floor + gap.max():.2e}.\n")


def fit_mixture(size: int) -> None:
    """Match σ(x) by Σ share Φ(x / scale), with more weight on the tail, whose logarithm is used."""
    x = np.linspace(-30, 0, 1500)

    def unpack(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = np.exp(unknowns[:size])
        return shares / shares.sum(), np.exp(unknowns[size:])

    def error(unknowns: np.ndarray) -> np.ndarray:
        shares, scales = unpack(unknowns)
        return ndtr(x[:, None] / scales) @ shares - expit(x)

    start = np.concatenate([-0.4 * (np.arange(size) - 1.5) ** 2, np.log(np.geomspace(0.9, 4.5, size))])
    best = least_squares(lambda unknowns: 1e6 * error(unknowns) * np.exp(-0.3 * x), start, max_nfev=5000).x
    shares, scales = unpack(best)
    print(f"SHARES = {tuple(shares.round(11).tolist())}\nSCALES = {tuple(scales.round(9).tolist())}")
    print(f"# The sigmoid is off by at most {np.abs(error(best)).max():.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--knots", type=int, default=10, help="on each side of zero")
    parser.add_argument("--nodes", type=int, default=6, help="of the normal mixture")
    args = parser.parse_args()
    fit_spline(args.knots)
    fit_mixture(args.nodes)


if __name__ == "__main__":
    main()
