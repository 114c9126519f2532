"""The conditional tensor factorization by the book, from the state dict as docs/saving.md defines it."""

import itertools
import math

import oracle
import torch

import torchstick as ts

LEVELS = [2, 4, 3, 1, 3]


def random_layer(levels=LEVELS, classes=3, **options):
    """A layer with every parameter away from its starting value."""
    options = {"max_features": 2, "rank": 3, "num_tensors": 2, "num_data": 50, "dtype": torch.float64} | options
    layer = ts.ConditionalTensorFactorization(levels, classes, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_()
        layer.selection[..., :-1] += 1.5
    return layer


def random_codes(rows, levels=LEVELS, missing=0.0):
    codes = (torch.rand(rows, len(levels)) * torch.as_tensor(levels)).long()
    return codes.masked_fill(torch.rand(codes.shape) < missing, -1)


def random_probabilities(rows, levels=LEVELS):
    absent = torch.arange(max(levels)) >= torch.tensor(levels)[:, None]
    return torch.randn(rows, *absent.shape, dtype=torch.float64).masked_fill(absent, -math.inf).softmax(2)


def log_probs(layer, x):
    state = {name: value.double() for name, value in layer.named_parameters()}
    levels, rank, classes = layer.levels.tolist(), layer.rank, layer.num_classes
    predictors, width = len(levels), max(levels)
    tensors, slots, _ = state["selection"].shape
    probs = torch.zeros(len(x), predictors, width, dtype=torch.float64)
    for row, j in itertools.product(range(len(x)), range(predictors)):
        if x.ndim == 3:
            probs[row, j] = x[row, j]
        elif x[row, j] >= 0:
            probs[row, j, x[row, j]] = 1
        else:
            probs[row, j, : levels[j]] = state["level_logits"][j, : levels[j]].detach().softmax(0)

    start = torch.tensor([-math.log(20 * predictors * tensors * slots)] * predictors + [0], dtype=torch.float64)
    leaning = torch.tensor([[4.0 * (h == level * rank // width) for h in range(rank)] for level in range(width)])
    uniform = torch.tensor([-math.log(classes - 1 - k) for k in range(classes - 1)], dtype=torch.float64)
    scores = torch.zeros(len(x), classes, dtype=torch.float64)
    for t in range(tensors):
        latent = []
        for m in range(slots):
            choice, grouping = (start + 4 * state["selection"][t, m]).softmax(0), leaning + state["grouping"][t, m]
            held = sum(choice[j] * probs[:, j] @ grouping.softmax(1) for j in range(predictors))
            latent.append(held + choice[-1] * (torch.arange(rank) == 0))
        mixture = 0
        for cell, indices in enumerate(itertools.product(range(rank), repeat=slots)):
            share = math.prod(latent[m][:, h, None] for m, h in enumerate(indices))
            cell_log_probs = oracle.log_probs(oracle.chain(range(classes)), state["core"][t, cell] + uniform)
            mixture = mixture + share * cell_log_probs.exp()
        scores = scores + mixture.log()
    if tensors > 1:
        scores = scores + state["bias"] + (probs[..., None] * state["main_effects"]).sum((1, 2)) / predictors**0.5
    return scores.log_softmax(1)


def partitions(levels):
    """Every grouping of so many levels, numbered by first appearance."""
    everything = itertools.product(range(levels), repeat=levels)
    return [groups for groups in everything if all(g <= max(groups[:i], default=-1) + 1 for i, g in enumerate(groups))]


def log_marginal(given, outcomes, size):
    """Of outcomes that have a Dirichlet(1 / size) distribution for each given value."""
    total, seen = 0.0, []
    for value, outcome in zip(given, outcomes, strict=True):
        total += math.log((seen.count((value, outcome)) + 1 / size) / (sum(v == value for v, _ in seen) + 1))
        seen.append((value, outcome))
    return total
