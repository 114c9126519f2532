"""A pandas column as codes of levels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ._tensor.predictors import MISSING

OTHER = "(other)"


@dataclass(frozen=True)
class Levels:
    """Each of the ``known`` values is a level, but for those past the last of ``names``, which share it."""

    known: pd.Index
    names: list[Any]

    def encode(self, values: pd.Series) -> NDArray[np.intp]:
        return np.minimum(self.known.get_indexer(values.astype(object)), len(self.names) - 1)


@dataclass(frozen=True)
class Bins:
    edges: pd.Index
    names: list[Any]

    def encode(self, values: pd.Series) -> NDArray[np.intp]:
        codes, present = np.full(len(values), MISSING), values.notna().to_numpy()
        try:
            codes[present] = self.edges.searchsorted(values[present].infer_objects())
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"column {values.name!r} must hold {self.edges.dtype} as in fit, got {values.dtype}"
            ) from error
        return codes


Column = Levels | Bins


def read_column(values: pd.Series, max_levels: int, bins: int) -> Column:
    values = values.dropna().infer_objects()
    counts, kind = values.astype(object).value_counts(sort=False), values.dtype.kind
    is_measured = kind in "mM" or (kind == "f" and (values != values.round()).any())
    if len(values) and (is_measured or (kind in "iuf" and len(counts) > max_levels)):
        ordered = values.sort_values().to_numpy()
        edges = np.unique(ordered if len(counts) <= bins else ordered[len(ordered) * np.arange(1, bins) // bins])
        edges = pd.Index(edges[edges < ordered[-1]])
        return Bins(edges, [*(f"≤ {edge}" for edge in edges), f"> {edges[-1]}" if len(edges) else OTHER])
    known = sorted(counts.index, key=None if kind in "biuf" else str)
    if len(known) > max_levels:
        known.sort(key=lambda level: -counts.loc[level])
    names = known if 0 < len(known) <= max_levels else [*known[: max_levels - 1], OTHER]
    return Levels(pd.Index(known, dtype=object), names)
