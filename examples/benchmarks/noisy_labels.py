"""The bottleneck head on Letter with a fifth of the training labels flipped, beside softmax and a sampled version."""

import math

import data
import torch
from accuracy import mlp
from layers import Softmax, training_step
from measure import command_line, milliseconds, print_setup, print_table, time_in_turns
from torch import Tensor, nn
from training import accuracy_and_nll, features_of, train

import torchstick as ts

FEATURES, CLASSES, LATENTS = 256, 26, 32


def noisy_nll(log_probs: Tensor, target: Tensor, share: Tensor) -> Tensor:
    """Averaged over any leading axis of draws."""
    clean = log_probs[..., torch.arange(len(target)), target]
    return -torch.logaddexp(clean + (-share).log1p(), share.log() - math.log(CLASSES)).mean()


class NoisySoftmax(Softmax):
    """Softmax with the bottleneck's model of label noise."""

    def __init__(self) -> None:
        super().__init__(FEATURES, CLASSES)
        self.noise_logit = nn.Parameter(torch.tensor(-0.3))

    def forward(self, x: Tensor, target: Tensor | None = None) -> Tensor:
        log_probs = super().forward(x)
        return log_probs if target is None else noisy_nll(log_probs, target, (10 * self.noise_logit).sigmoid())


class Sampled(ts.BottleneckStickBreakingHead):
    """The usual variational bottleneck: the same model, with its loss estimated from draws of z."""

    def __init__(self, draws: int, **options: float) -> None:
        super().__init__(FEATURES, CLASSES, LATENTS, **options)
        self.draws = draws

    def forward(self, x: Tensor, target: Tensor | None = None) -> Tensor:
        if target is None:
            return super().forward(x)
        mean, var = self.encode(x)
        z = mean + var.sqrt() * torch.randn(self.draws, *mean.shape)
        kl = (var + mean.square() - 1 - var.log()).sum(1).mean() / 2
        return noisy_nll(self.decode(z), target, self.label_noise) + self.beta * kl


def bottleneck(**options: float) -> nn.Module:
    return ts.BottleneckStickBreakingHead(FEATURES, CLASSES, LATENTS, **options)


# Each method's settings: a head, and the weight decay.
DECAYS, BETAS = (0.01, 0.1, 0.5), (0.0003, 0.001, 0.003)
METHODS = {
    "softmax": {f"weight decay {d}": (lambda: Softmax(FEATURES, CLASSES), d) for d in DECAYS},
    "softmax with the same noise model": {f"weight decay {d}": (NoisySoftmax, d) for d in DECAYS},
    "**bottleneck**": {f"beta {b}": (lambda b=b: bottleneck(beta=b), 0.01) for b in BETAS},
    "the same, default options": {"": (bottleneck, 0.01)},
    "the same, `noisy_labels=False`": {
        f"beta {b}": (lambda b=b: bottleneck(beta=b, noisy_labels=False), 0.01) for b in BETAS
    },
    "sampled, one draw": {f"beta {b}": (lambda b=b: Sampled(1, beta=b), 0.01) for b in BETAS},
}


def main() -> None:
    args = command_line(__doc__, data=True).parse_args()
    torch.manual_seed(0)
    print_setup()
    (x, y), test = data.letter(args.data)
    flipped = y.where(torch.rand(len(y)) >= 0.2, (y + torch.randint(1, CLASSES, y.shape)) % CLASSES)
    cut = len(y) * 15 // 16
    noisy, validation = data.Split(x[:cut], flipped[:cut]), data.Split(x[cut:], y[cut:])

    def run(make_head: type[nn.Module], decay: float) -> list[tuple[float, float]]:
        torch.manual_seed(0)
        body, head = mlp(), make_head()
        train(body, head, noisy, 0.1 if args.quick else 30, 128, 3e-3, decay)
        return [accuracy_and_nll(head, features_of(body, x), y) for x, y in (validation, test)]

    rows = []
    for method, settings in METHODS.items():
        results = {name: run(*setting) for name, setting in settings.items()}
        best = min(results, key=lambda name: results[name][0][1])
        tried = ", ".join(f"{result[0][1]:.3f}" for result in results.values())
        rows.append([method, tried, best, *map(format, results[best][1], (".2f", ".4f"))])
    print_table(["Letter, 20% flipped", "validation NLL of each setting", "chosen", "accuracy, %", "NLL"], rows)

    layers = {"softmax": Softmax(FEATURES, CLASSES), "bottleneck": bottleneck()}
    layers |= {f"sampled, {draws} x": Sampled(draws) for draws in (1, 12)}
    steps = {name: training_step(layer, 128, FEATURES, CLASSES) for name, layer in layers.items()}
    times = time_in_turns(steps, 1 if args.quick else 7)
    print_table(["a step of 128 rows", "ms (range)"], [[name, milliseconds(turns)] for name, turns in times.items()])


if __name__ == "__main__":
    main()
