"""Train a network with a Bayesian head under DDP, then fit the posterior to the rows of all ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torchstick as ts

ROWS, FEATURES, CLASSES = 2000, 16, 8


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU())
        self.head = ts.BayesianStickBreakingHead(32, CLASSES, num_data=ROWS)  # the rows of all ranks together

    def forward(self, x: Tensor, target: Tensor | None = None) -> Tensor:
        return self.head(self.body(x), target)  # DDP sees only what goes through forward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that the script works")
    parser.add_argument("--cpu", action="store_true", help="leave any GPUs alone")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available() and not args.cpu
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    y = torch.randint(CLASSES, (2 * ROWS,), device=device)
    x = torch.randn(CLASSES, FEATURES, device=device)[y] + torch.randn(2 * ROWS, FEATURES, device=device)
    own_x, own_y = x[rank:ROWS:ranks], y[rank:ROWS:ranks]

    model = Classifier().to(device)
    parallel, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3 if args.quick else 300):
        batch = torch.randint(len(own_y), (64,), device=device)
        optimizer.zero_grad()
        parallel(own_x[batch], own_y[batch]).backward()
        optimizer.step()

    with torch.no_grad():
        model.head.fit(model.body(own_x), own_y, progress=False)  # every rank calls it, and gets the same posterior
        accuracy = (model(x[ROWS:]).argmax(1) == y[ROWS:]).float().mean()
    if rank == 0:
        print(f"fitted on the {ROWS} rows of {ranks} ranks; held-out accuracy {accuracy:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
