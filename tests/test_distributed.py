"""Two gloo ranks on loopback must end where one process with all the rows does."""

import os
import socket

import pytest
import torch
import torch.distributed as dist
from helpers import blobs, fitted_head
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchstick as ts

TARGETS = torch.tensor([0, 0, 7, 7])


def train(rows, wrap):
    torch.manual_seed(0)
    x = torch.randn(4, 3)
    heads = {
        "default": ts.StickBreakingHead(3, 8),
        "small tree": ts.StickBreakingHead(3, 8, tree=ts.StickTree.balanced(8)),
        "by path": ts.StickBreakingHead(3, 128, tree=ts.StickTree.balanced(128)),
        "Bayesian": ts.BayesianStickBreakingHead(3, 8, num_data=4),
        "Bayesian, linear": ts.BayesianStickBreakingHead(3, 8, num_data=4, sticks="linear", covariance="full"),
    }
    for head in heads.values():
        model, optimizer = wrap(head), torch.optim.SGD(head.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(x[rows], TARGETS[rows]).backward()
            optimizer.step()
    return {name: head.state_dict() for name, head in heads.items()}


def fit(rows):
    """The ranks hold different classes, and different numbers of rows."""
    torch.manual_seed(0)
    x, y = blobs()
    by_class = y.argsort(stable=True)[rows]
    heads = [fitted_head(x[by_class], y[by_class], sticks=sticks) for sticks in ("coupled", "linear")]
    for head in heads:
        head.update(x[by_class], y[by_class], progress=False)
    return [(head.calibrate(x[by_class], y[by_class])(x).detach(), head.num_data) for head in heads]


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    results = train(slice(2 * rank, 2 * rank + 2), DistributedDataParallel), fit([slice(50), slice(50, None)][rank])
    torch.save(results, folder / f"{rank}.pt")
    x, y = blobs()
    with pytest.raises((ValueError, RuntimeError), match=["features must be finite", "another rank failed"][rank]):
        fitted_head(x / rank, y)
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = train(slice(None), lambda head: head), fit(slice(None))
    for rank in range(2):
        trained, fitted = torch.load(tmp_path / f"{rank}.pt")
        assert_close(trained, expected[0])
        assert_close(fitted, expected[1], atol=1e-4, rtol=1e-4)
