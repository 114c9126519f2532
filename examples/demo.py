"""Train one network on the digits with softmax and with sticks, show uncertainty, and time many classes."""

import argparse
import time
from statistics import median

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

import torchstick as ts


def digits() -> list[Tensor]:
    x, y = load_digits(return_X_y=True)
    parts = train_test_split(x.astype("float32") / 16, y, test_size=0.3, stratify=y, random_state=0)
    return [torch.from_numpy(part) for part in parts]


def train(output_layer: type[nn.Module], x: Tensor, y: Tensor, epochs: int) -> nn.Sequential:
    """The loop is the same for both layers: the head's log-probabilities pass for logits."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), output_layer(128, int(y.max()) + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in trange(epochs, desc=output_layer.__name__, leave=False):
        for rows in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


def compare_on_digits(epochs: int) -> None:
    x, test_x, y, test_y = digits()
    print(f"Digits: {len(y)} training and {len(test_y)} test images")
    for name, layer in {"Linear + softmax": nn.Linear, "StickBreakingHead": ts.StickBreakingHead}.items():
        scores = train(layer, x, y, epochs)(test_x).detach()
        accuracy = (scores.argmax(1) == test_y).float().mean()
        print(f"  {name:<20} accuracy {accuracy:.1%}   NLL {F.cross_entropy(scores, test_y):.3f}")


def show_uncertainty() -> None:
    x, test_x, y, test_y = digits()
    head = ts.BayesianStickBreakingHead(64, 7)
    head.fit(x[y < 7], y[y < 7])
    print("\nA Bayesian head fitted to the pixels of the digits 0-6: mean uncertainty in nats")
    for name, images in {"digits 0-6": test_x[test_y < 7], "digits 7-9, unseen": test_x[test_y >= 7]}.items():
        uncertainty = head.uncertainty(images)
        print(
            f"  {name:<20} aleatoric {uncertainty.aleatoric.mean():.2f}   epistemic {uncertainty.epistemic.mean():.2f}"
        )


def compare_with_many_classes(rows: int, features: int, classes: int) -> None:
    x, y = torch.randn(rows, features, requires_grad=True), torch.randint(classes, (rows,))
    linear = nn.Linear(features, classes)
    head = ts.StickBreakingHead(features, classes, tree=ts.StickTree.balanced(classes))
    print(f"\n{classes:,} classes, {rows:,} rows of {features} features: forward and backward")
    seconds = []
    for name, layer, loss in [
        ("Linear + softmax", linear, lambda: F.cross_entropy(linear(x), y)),
        ("linear tree", head, lambda: head(x, y)),
    ]:
        runs = []
        for _ in range(5):
            layer.zero_grad()
            start = time.perf_counter()
            loss().backward()
            runs.append(time.perf_counter() - start)
        seconds.append(median(runs))
        print(f"  {name:<20} {1e3 * seconds[-1]:7.1f} ms   {seconds[0] / seconds[-1]:5.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that the script works")
    quick = parser.parse_args().quick
    compare_on_digits(epochs=2 if quick else 40)
    show_uncertainty()
    compare_with_many_classes(*((64, 16, 512) if quick else (2048, 512, 32768)))


if __name__ == "__main__":
    main()
