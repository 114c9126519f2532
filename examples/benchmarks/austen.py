"""A word-level language model on Jane Austen's novels: perplexity, training time and prediction time."""

import math
import time
from collections.abc import Callable

import data
import torch
from layers import AdaptiveSoftmax, Softmax
from measure import command_line, milliseconds, print_setup, print_table, time_in_turns
from torch import Tensor, nn
from training import accuracy_and_nll, features_of, train

import torchstick as ts

HIDDEN = 128
WARM_UP_EPOCHS = 0.5
OPTIONS = {"batch": 1024, "lr": 5e-3, "weight_decay": 0.1}


def network(words: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(words, 64), nn.Flatten(), nn.Linear(192, HIDDEN), nn.LayerNorm(HIDDEN), nn.GELU())


def softmax(body: nn.Module, text: data.Split, counts: Tensor) -> nn.Module:
    head = Softmax(HIDDEN, len(counts))
    head.bias.data = (counts.clamp(min=0.5) / counts.sum()).log()
    return head


def adaptive(body: nn.Module, text: data.Split, counts: Tensor) -> nn.Module:
    """Only its first level has biases."""
    head = AdaptiveSoftmax(HIDDEN, len(counts))
    frequent, *clusters = counts.tensor_split(head.cutoffs[:-1])
    totals = torch.cat([frequent, torch.stack([cluster.sum() for cluster in clusters])])
    head.head.bias.data = (totals.clamp(min=0.5) / counts.sum()).log()
    return head


def huffman(body: nn.Module, text: data.Split, counts: Tensor) -> nn.Module:
    return ts.StickBreakingHead(HIDDEN, len(counts), tree=ts.StickTree.from_counts(counts)).init_bias(counts)


def rebuilt(body: nn.Module, text: data.Split, counts: Tensor) -> nn.Module:
    """The recipe of docs/many-classes.md."""
    train(body, huffman(body, text, counts), text, WARM_UP_EPOCHS, **OPTIONS)
    tree = ts.StickTree.from_features(features_of(body, text.x), text.y, len(counts))
    return ts.StickBreakingHead(HIDDEN, len(counts), tree=tree).init_bias(counts)


HEADS: dict[str, Callable[[nn.Module, data.Split, Tensor], nn.Module]] = {
    "Linear + softmax": softmax,
    "AdaptiveLogSoftmaxWithLoss": adaptive,
    "linear tree from counts": huffman,
    "linear tree from the recipe": rebuilt,
}


@torch.no_grad()
def compare_predictions(trained: dict[str, tuple[nn.Module, Tensor]], rounds: int) -> None:
    """Each model predicts from its own hidden states for the same 1,024 positions."""
    (dense, dense_x), (tiered, tiered_x), _, (tree, x) = trained.values()
    jobs = {
        "softmax: argmax of the scores": lambda: nn.Linear.forward(dense, dense_x).argmax(1),
        "adaptive softmax: predict": lambda: tiered.predict(tiered_x),
        "tree: argmax of head(x)": lambda: tree(x).argmax(1),
        "tree: predict": lambda: tree.predict(x),
        "tree: topk, k = 5": lambda: tree.topk(x, 5),
        "tree: sample": lambda: tree.sample(x),
    }
    times = time_in_turns(jobs, rounds)
    print_table([f"{len(x)} rows", "ms (range)"], [[name, milliseconds(turns)] for name, turns in times.items()])
    print(f"predict agrees with the tree's dense argmax on {(tree.predict(x) == tree(x).argmax(1)).sum()} rows")


def main() -> None:
    parser = command_line(__doc__, data=True)
    parser.add_argument("--validate", action="store_true", help="score rows carved from the training set")
    args = parser.parse_args()
    text, held_out, words = data.austen(args.data, args.validate)
    counts = text.y.bincount(minlength=words)
    print_setup()
    rows, trained = [], {}
    for name, make_head in HEADS.items():
        torch.manual_seed(0)
        body = network(words)
        start = time.perf_counter()
        head = make_head(body, text, counts)
        train(body, head, text, 0.01 if args.quick else 2, **OPTIONS)
        seconds = time.perf_counter() - start
        features = features_of(body, held_out.x)
        accuracy, nll = accuracy_and_nll(head, features, held_out.y)
        rows.append([name, f"{math.exp(nll):.1f}", f"{accuracy:.1f}", f"{seconds:.1f}"])
        trained[name] = head, features[:: max(len(features) // 1024, 1)][:1024].contiguous()
    print_table([f"Austen, K {words}", "perplexity", "accuracy, %", "training, s"], rows)
    compare_predictions(trained, rounds=1 if args.quick else 7)


if __name__ == "__main__":
    main()
