"""What a first look at the data tells: the location, spread and axes of the features, and the classes' means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._tree.structure import StickTree
from .rows import Rows, Stream


@dataclass(frozen=True)
class Summary:
    class_counts: Tensor  # (K,)
    class_means: Tensor  # (K, D), about the mean of all rows
    mean: Tensor  # (D,)
    variances: Tensor  # (D,) along the axes, about the origin if one was given and else the mean
    axes: Tensor | None  # (D, D) eigenvectors, or None for the features' own axes
    dominant_feature: int | None  # one that holds nearly all the variance

    @property
    def radius(self) -> float:
        """The root mean square length of a row. Constant features have none, and get 1."""
        radius = float(self.variances.sum().sqrt())
        return radius if radius > 1e-15 else 1.0

    def along_axes(self, features: Tensor) -> Tensor:
        return features if self.axes is None else features @ self.axes


def count_rows(data: Stream[Rows], like: Tensor) -> tuple[int, float]:
    """A pass that checks every row. Returns their number, and how many labels a row is worth, which is at least 1."""
    rows, trials = totals = like.new_zeros(2, dtype=torch.float64)

    def add(block: Rows) -> None:
        features, targets = block
        rows.add_(len(features))
        trials.add_(len(features) if targets.is_labels else targets.values.sum(dtype=trials.dtype))

    data.accumulate(add, totals)
    return int(rows), max(float(trials) / max(int(rows), 1), 1)


def summarise(
    data: Stream[Rows], rows: int, like: Tensor, tree: StickTree, origin: Tensor | None, rotated: bool
) -> Summary:
    """Two passes, so that a large mean does not swallow a small variance."""
    width, wide = like.shape[-1], like.new_empty(0, dtype=torch.float64)
    total, counts = wide.new_zeros(width), wide.new_zeros(tree.num_classes)
    data.accumulate(lambda block: total.add_(block[0].sum(0, dtype=wide.dtype)), total)
    mean = total / rows
    sums, scatter = wide.new_zeros(len(counts), width), wide.new_zeros((width, width) if rotated else width)

    def add(block: Rows) -> None:
        features, targets = block[0] - mean, block[1].values
        if block[1].is_labels:
            counts.add_(targets.bincount(minlength=len(counts)))
            sums.index_add_(0, targets, features)
        else:
            counts.add_(targets.sum(0, dtype=wide.dtype))
            sums.addmm_(targets.to(wide).T, features)
        features = features if origin is None else features.add_(mean - origin)
        scatter.addmm_(features.T, features) if rotated else scatter.add_(features.square_().sum(0))

    data.accumulate(add, counts, sums, scatter)
    spread = scatter.diagonal() if rotated else scatter
    dominant = int(spread.argmax()) if spread.count_nonzero() > 1 and spread.max() > 0.99 * spread.sum() else None
    variances, axes = torch.linalg.eigh(scatter.div_(rows)) if rotated else (scatter / rows, None)
    return Summary(
        counts,
        sums.div_(counts.where(counts > 0, 1)[:, None]).to(like),
        mean.to(like),
        variances.clamp(min=0),
        None if axes is None else axes.to(like),
        dominant,
    )
