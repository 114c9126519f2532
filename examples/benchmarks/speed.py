"""Forward and backward time of the output layer alone: float32, uniform labels."""

from statistics import median

import torch
from layers import AdaptiveSoftmax, ChunkedSoftmax, Softmax, training_step
from measure import command_line, milliseconds, print_setup, print_table, time_in_turns
from torch import nn

import torchstick as ts

SIZES = [(256, 128, 10), (1024, 512, 1000), (2048, 512, 32768)]


def contenders(features: int, classes: int) -> dict[str, nn.Module]:
    balanced = ts.StickTree.balanced(classes)
    chunked = {"F.linear_cross_entropy": ChunkedSoftmax(features, classes)} if ChunkedSoftmax.available else {}
    return {
        "Linear + F.cross_entropy": Softmax(features, classes),
        **chunked,
        "AdaptiveLogSoftmaxWithLoss": AdaptiveSoftmax(features, classes),
        "default head": ts.StickBreakingHead(features, classes),
        "linear chain": ts.StickBreakingHead(features, classes, sticks="linear"),
        "linear balanced tree": ts.StickBreakingHead(features, classes, tree=balanced),
        "the same, sparse gradients": ts.StickBreakingHead(features, classes, tree=balanced, sparse=True),
    }


def main() -> None:
    quick = command_line(__doc__).parse_args().quick
    torch.manual_seed(0)
    print_setup()
    for size in [(32, 16, 200)] if quick else SIZES:
        steps = {name: training_step(layer, *size) for name, layer in contenders(*size[1:]).items()}
        times = time_in_turns(steps, rounds=1, burst=0) if quick else time_in_turns(steps, rounds=7)
        softmax = median(times["Linear + F.cross_entropy"])
        print_table(
            ["rows {}, D {}, K {}".format(*size), "ms (range)", "speed-up"],
            [[name, milliseconds(turns), f"{softmax / median(turns):.2f}"] for name, turns in times.items()],
        )


if __name__ == "__main__":
    main()
