"""Random groupings of levels, from their prior: the rank is uniform on 2..levels, and the partition given the rank."""

import torch
import torch.nn.functional as F
from torch import Tensor


def lone_shares(width: int, device: torch.device) -> Tensor:
    """At ``[n, k]``, the share of the partitions of n levels into k groups in which the last level is alone."""
    sizes = torch.arange(width + 1, dtype=torch.float64, device=device)
    log_counts, shares = (sizes == 0).double().log(), [torch.zeros_like(sizes)]  # Stirling numbers of the second kind
    for _ in range(width):
        alone = F.pad(log_counts[:-1], (1, 0), value=-torch.inf)
        log_counts = torch.logaddexp(alone, log_counts + sizes.log())
        shares.append((alone - log_counts).exp().nan_to_num())
    return torch.stack(shares)


def draw_groupings(levels: Tensor, shares: Tensor, generator: torch.Generator | None) -> Tensor:
    """``(*, width)`` groups, numbered by their first level, for ``(*)`` numbers of levels."""
    width = len(shares) - 1
    noise = torch.rand(width + 1, 2, *levels.shape, generator=generator, device=levels.device, dtype=shares.dtype)
    left, groups = (2 + (noise[0, 0] * (levels - 1)).long()).minimum(levels), []
    for level in range(width, 0, -1):
        exists = level <= levels
        alone = exists & (noise[level, 0] < shares[level, left])
        groups.append(torch.where(alone, left - 1, (noise[level, 1] * left).long()) * exists)
        left = left - alone.long()
    return torch.stack(groups[::-1], -1)
