"""Conditional tensor factorization beside tree ensembles, on DNA sequences and heart images."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import data
import torch
from classifiers import boosting, forest, tensor_fit, two_stage
from data import Split
from measure import command_line, print_setup, print_table
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from tqdm import tqdm

SETS = ["Promoter", "Splice-200", "Splice-2540", "SPECT"]


def splits(name: str, folder: Path, seeds: range) -> Iterator[tuple[Split, Split]]:
    if name == "SPECT":
        yield data.spect(folder)
        return
    rows = data.categorical(folder, "promoters.csv" if name == "Promoter" else "splice_acgt.csv")
    for seed in seeds:
        if name == "Promoter":
            folds = StratifiedKFold(5, shuffle=True, random_state=seed).split(rows.x, rows.y)
            yield from ((rows.rows(train), rows.rows(test)) for train, test in folds)
        else:
            order = torch.randperm(len(rows.y), generator=torch.Generator().manual_seed(seed))
            size = int(name.partition("-")[2])
            yield rows.rows(order[:size]), rows.rows(order[size:])


def main() -> None:
    parser = command_line(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    args = parser.parse_args()
    print_setup()
    methods = {
        "random forest": partial(forest, quick=args.quick),
        "random forest, tuned": partial(forest, quick=args.quick, tune=True),
        "gradient boosting": partial(boosting, quick=args.quick),
        "gradient boosting, tuned": partial(boosting, quick=args.quick, tune=True),
        "fit": tensor_fit,
        "fit, one tensor": partial(tensor_fit, num_tensors=1),
        "two-stage sampler": partial(two_stage, quick=args.quick),
    }
    for name in args.only:
        pairs, lines = list(splits(name, args.data, range(10)))[: 1 if args.quick else None], []
        levels = (torch.cat([split.x for split in pairs[0]]).amax(0) + 1).tolist()
        for label, method in methods.items():
            scores, inclusion = [], []
            for train, test in tqdm(pairs, f"{name}: {label}", leave=False):
                fit = method(train, levels)
                probs = fit.predict(test.x)
                guess, loss = probs.argmax(1), -probs.gather(1, test.y[:, None]).clamp(min=1e-3).log().mean()
                scores.append([(guess != test.y).float().mean(), 1 - balanced_accuracy_score(test.y, guess), loss])
                inclusion += [] if fit.inclusion is None else [fit.inclusion]
            positions = (torch.stack(inclusion).mean(0) > 0.5).nonzero()[:, 0] + 1 if inclusion else torch.zeros(0)
            means = (f"{value:.4f}" for value in torch.tensor(scores).mean(0))
            lines.append([label, *means, " ".join(map(str, positions.tolist()))])
        print_table([name, "error", "balanced error", "NLL", "selected positions, from 1"], lines)


if __name__ == "__main__":
    main()
