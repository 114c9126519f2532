"""Finding a few interacting predictors: by fit, by the two-stage sampler, by gradient steps, and among 100,000."""

import resource
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from classifiers import Fit, boosting, forest, tensor_fit, two_stage
from data import Split
from measure import command_line, print_setup, print_table
from simulated import LEVELS, Simulation, simulate
from tqdm import tqdm

import torchstick as ts


def told_the_truth(table: Simulation, rows: int) -> torch.Tensor:
    """P(y = 1) for the test rows from the true cells' counts, under the published Dirichlet(1/2) prior."""
    cells = (table.x[:, table.true] * LEVELS ** torch.arange(len(table.true))).sum(1)
    counts = torch.full((LEVELS ** len(table.true), 2), 0.5)
    counts.index_put_((cells[:rows], table.y[:rows]), torch.ones(rows), accumulate=True)
    return (counts[:, 1] / counts.sum(1))[cells[rows:]]


def compare(tables: list[Simulation], rows: int, methods: dict[str, Callable[..., Fit]]) -> list[list[object]]:
    scores = defaultdict(list)
    for table in tqdm(tables, f"n = {rows}", leave=False):
        train, levels = Split(table.x[:rows], table.y[:rows]), [LEVELS] * table.x.shape[1]
        for name, method in {"told the true predictors": None, **methods}.items():
            start = time.perf_counter()
            fit = method and method(train, levels)
            seconds = time.perf_counter() - start
            probs = fit.predict(table.x[rows:])[:, 1] if fit else told_the_truth(table, rows)
            wrong = (0.5 - (table.y[rows:] - 0.5) * (probs - 0.5).sign()).mean()  # a tie is half wrong
            scores[name].append((wrong, (probs - table.probs[rows:]).square().mean(), seconds, fit and fit.inclusion))
    lines = []
    for name, runs in scores.items():
        *numbers, inclusion = zip(*runs, strict=True)
        errors, squares, seconds = torch.tensor(numbers)
        found = ["", ""] if inclusion[0] is None else describe(torch.stack(inclusion), tables[0].true)
        lines.append([len(tables[0].true), rows, name, f"{errors.mean():.3f}", f"{squares.mean():.4f}", *found])
        lines[-1].append(f"{seconds.mean():.1f} ({seconds.max():.1f})")
    return lines


def describe(inclusion: torch.Tensor, true: list[int]) -> list[str]:
    others = inclusion.index_fill(1, torch.tensor(true, dtype=torch.long), 0)
    return [f"{inclusion[:, true].mean():.2f} ({inclusion[:, true].min():.2f})" if true else "", f"{others.max():.2f}"]


def by_gradient_steps(tables: list[Simulation], rows: int, batch: int, steps: int, **options: int) -> list[object]:
    exact, errors, start = 0, [], time.perf_counter()
    for seed, table in enumerate(tqdm(tables, "gradient steps", leave=False)):
        torch.manual_seed(seed)
        layer = ts.ConditionalTensorFactorization([LEVELS] * table.x.shape[1], 2, num_data=rows, **options)
        optimizer = torch.optim.Adam(layer.parameters(), 0.05)
        for _ in range(steps):
            chosen = torch.randperm(rows)[:batch]
            optimizer.zero_grad()
            layer(table.x[chosen], table.y[chosen]).backward()
            optimizer.step()
        exact += layer.selected_predictors().tolist() == table.true
        errors.append((layer.predict(table.x[rows:]) != table.y[rows:]).float().mean())
    step = (time.perf_counter() - start) / len(tables) / steps
    return [
        layer.num_tensors,
        batch,
        f"{exact} of {len(tables)}",
        f"{torch.stack(errors).mean():.3f}",
        f"{1e3 * step:.0f}",
    ]


def planted_pair(predictors: int, visible: bool, seed: int, rows: int = 2000) -> list[object]:
    """The second predictor has no effect alone, and neither has the first unless it is ``visible``."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(3, (rows, predictors), generator=generator, dtype=torch.int8)
    pair = torch.randperm(predictors, generator=generator)[:2]
    first, second = x[:, pair].long().T
    logits = 1.5 * ((first + second) % 3 - 1) + 0.8 * visible * (first - 1)
    y, start = torch.bernoulli(logits.sigmoid(), generator=generator).long(), time.perf_counter()
    selected = ts.ConditionalTensorFactorization([3] * predictors, 2).fit(x, y).selected_predictors()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    found = selected.tolist() == sorted(pair.tolist())
    return [f"{predictors:,}", "one" if visible else "neither", found, f"{seconds:.0f}", f"{peak:.1f}"]


def main() -> None:
    parts = ["fit", "sizes", "gradient", "wide"]
    parser = command_line(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    print_setup()

    def tables(relevant: int) -> list[Simulation]:
        seeds = range(args.first_seed, args.first_seed + (1 if args.quick else 10))
        return [simulate(seed, relevant, 16 if args.quick else 600) for seed in seeds]

    header = ["true predictors", "n", "", "error", "aMSE", "inclusion (least)", "largest other", "s (most)"]
    if "fit" in args.only:
        methods = {
            "fit": tensor_fit,
            "fit, one tensor": lambda *data: tensor_fit(*data, num_tensors=1),
            "two-stage sampler": lambda *data: two_stage(*data, args.quick),
            "random forest": lambda *data: forest(*data, args.quick),
            "gradient boosting": lambda *data: boosting(*data, args.quick),
        }
        sizes = [100] if args.quick else [200, 400, 600, 800]
        for rows in sizes:
            print_table(header[:-1], [line[:-1] for line in compare(tables(3), rows, methods)])
    if "sizes" in args.only:
        cases = [(0, 100)] if args.quick else [(0, 800), (1, 800), (2, 800), (3, 800), (4, 800)]
        print_table(header, [line for count, n in cases for line in compare(tables(count), n, {"fit": tensor_fit})])
    if "gradient" in args.only:
        steps = 2 if args.quick else 1000
        runs = [by_gradient_steps(tables(3), 800, batch, steps) for batch in (800, 400)]
        print_table(["tensors", "batch", "exactly the three", "error", "ms a step"], runs)
    if "wide" in args.only:
        cases = [(20, True)] if args.quick else [(1300, False), (100_000, True)]
        runs = [planted_pair(*case, args.first_seed) for case in cases]
        print_table(["predictors", "visible alone", "found", "s", "the process's peak, GB"], runs)


if __name__ == "__main__":
    main()
