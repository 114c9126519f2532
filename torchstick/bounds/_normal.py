"""The standard normal distribution, from functions that every backend vectorises."""

import math

import torch
from torch import Tensor

from .._runtime import LOG2_E


def cdf(z: Tensor) -> Tensor:
    """Φ(z), with its relative precision kept in the lower tail."""
    return torch.erfc(z * -math.sqrt(0.5)) / 2


def pdf(z: Tensor) -> Tensor:
    return torch.exp2(z.square() * (-LOG2_E / 2)) / math.sqrt(2 * math.pi)


def expected_relu(mean: Tensor, std: Tensor) -> Tensor:
    z = mean / std
    return mean * cdf(z) + std * pdf(z)
