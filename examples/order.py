"""Does the order of the sticks matter? Three priors on the simplex, and how a chain's later sticks learn."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

import torchstick as ts
from torchstick import plot
from torchstick.distributions import GeneralizedDirichlet, exchangeable_prior
from torchstick.functional import stick_breaking


def priors(classes: int) -> dict[str, Distribution]:
    exact = exchangeable_prior(ts.StickTree.chain(classes))
    standard = Normal(torch.zeros(classes - 1), 1)
    return {"N(0, 1)": standard, "matched Gaussian": exact.matched_normal(), "logit-Beta": exact}


def predictive(prior: Distribution, counts: Tensor) -> Tensor:
    """The posterior mean of the class probabilities on a chain, by a sum over each stick's log-odds."""
    logits = torch.linspace(-15, 15, 1501)[:, None]
    left, right = counts[:-1], counts.flip(0).cumsum(0).flip(0)[1:]
    weights = (prior.log_prob(logits) + left * logits - (left + right) * torch.nn.functional.softplus(logits)).softmax(
        0
    )
    return stick_breaking((weights * logits.sigmoid()).sum(0).logit())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that the script works")
    parser.add_argument("--plot", type=Path, default=Path("order.png"))
    args = parser.parse_args()
    torch.manual_seed(0)
    figure, axes = plt.subplot_mosaic("aabbcc;dddeee", figsize=(10, 6.5), layout="constrained")

    print("How often each of four classes is the largest, in 10,000 draws")
    for (name, prior), ax in zip(priors(3).items(), "abc", strict=True):
        plot.simplex(stick_breaking(prior.sample((3000,))), ["first", "second", "last"], ax=axes[ax]).set_title(name)
        largest = stick_breaking(priors(4)[name].sample((10_000,))).argmax(1)
        print(f"{name:>18}:", *(f"{share:.3f}" for share in largest.bincount() / len(largest)))

    classes = 10
    prior = exchangeable_prior(ts.StickTree.chain(classes))
    for each in (1, 10, 100):
        posterior = GeneralizedDirichlet(prior.concentration1, prior.concentration0).posterior([each] * classes)
        axes["d"].plot(posterior.sticks.variance.numpy(), "o-", label=f"{each * classes} rows")
    axes["d"].set(xlabel="stick", ylabel="posterior variance of the log-odds", yscale="log")
    axes["d"].legend(frameon=False, ncols=3, loc=(0.03, 0.18))

    print("Total variation between the predictions of a chain of ten classes and of its reverse")
    sizes, repeats = [0, 3, 10, 30, 100], 2 if args.quick else 200
    shares = torch.distributions.Dirichlet(torch.ones(classes)).sample((repeats,))
    counts = [
        [torch.multinomial(row, 100, True)[:size].bincount(minlength=classes) for row in shares] for size in sizes
    ]
    for name, prior in priors(classes).items():
        gaps = [
            float(
                sum((predictive(prior, row) - predictive(prior, row.flip(0)).flip(0)).abs().sum() / 2 for row in rows)
            )
            for rows in counts
        ]
        axes["e"].plot(list(map(str, sizes)), [gap / repeats for gap in gaps], "o-", label=name)
        print(f"{name:>18}:", *(f"{gap / repeats:.3f}" for gap in gaps), "after", *sizes, "rows")
    axes["e"].set(xlabel="rows seen", ylabel="total variation from the reverse order")
    axes["e"].legend(frameon=False)
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
