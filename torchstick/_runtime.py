"""What the surroundings of a call allow: its precision, and whether it may look at values."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

# Hot exponentials are taken in base 2, which torch vectorises well on every CPU.
LOG2_E = 1 / math.log(2)
# The type of device whose tensors go to the Triton kernels, if any.
TRITON_DEVICE = "cuda" if os.environ.get("TORCHSTICK_TRITON") != "0" and find_spec("triton") else None

Table = tuple[tuple[float, ...], ...]


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums over sticks run in: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def full_precision(like: Tensor) -> torch.autocast:
    """A context without autocast on the device of ``like``."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


@contextmanager
def outside_autograd(like: Tensor) -> Iterator[None]:
    """A fit takes its own small gradients, whatever mode its caller is in."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(like):
        yield


def is_transformed() -> bool:
    """Whether the call runs under a ``torch.func`` transform."""
    return torch._C._are_functorch_transforms_active()


def is_exporting() -> bool:
    """``torch.compiler.is_exporting()``, which in torch 2.11 is also true under ``torch.compile``."""
    return torch.compiler._is_exporting_flag


def is_traced() -> bool:
    """Whether the call is being recorded or transformed, so that it cannot branch on values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed()  # type: ignore[attr-defined]


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether branching on the values of ``tensor`` is both possible and free of synchronisation."""
    return tensor.device.type == "cpu" and not is_traced()


def uses_triton(*tensors: Tensor) -> bool:
    """Whether the kernels can take these. They work in float32, and have no form for export or for ``torch.func``."""
    if tensors[0].device.type != TRITON_DEVICE or is_transformed():
        return False
    if is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    return all(tensor.numel() > 0 and tensor.dtype != torch.float64 for tensor in tensors)


def constant(table: Table, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table as a tensor that must not be changed. It is kept, because a copy to a GPU waits for all queued work."""
    if device.type == "cpu" or is_traced():
        return torch.tensor(table, dtype=dtype, device=device)
    return _kept_constant(table, dtype, device)


@functools.cache
def _kept_constant(table: Table, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(table, dtype=dtype, device=device)


def row_blocks(rows: int, size: int) -> list[slice]:
    """Slices of ``size`` rows that cover ``rows``. No rows make one empty block, and so does any number in export."""
    size = max(size, 1)
    if is_exporting() or rows <= size:
        return [slice(None)]
    return [slice(start, start + size) for start in range(0, rows, size)]
