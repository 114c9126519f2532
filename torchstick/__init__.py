"""Deep stick-breaking likelihoods for PyTorch."""

from . import distributions, functional
from ._head import StickBreakingHead
from ._swap import replace_last_linear
from ._tree.structure import StickTree

__all__ = ["StickBreakingHead", "StickTree", "distributions", "functional", "replace_last_linear"]
__version__ = "0.1.0"
