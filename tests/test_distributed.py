"""Two gloo ranks on loopback must end where one process with all the rows does."""

import os
import socket

import torch
import torch.distributed as dist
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
    }
    for head in heads.values():
        model, optimizer = wrap(head), torch.optim.SGD(head.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(x[rows], TARGETS[rows]).backward()
            optimizer.step()
    return {name: head.state_dict() for name, head in heads.items()}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(train(slice(2 * rank, 2 * rank + 2), DistributedDataParallel), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = train(slice(None), lambda head: head)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
