"""Torch distributions built from sticks."""

from ._categorical import StickBreakingCategorical

__all__ = ["StickBreakingCategorical"]
