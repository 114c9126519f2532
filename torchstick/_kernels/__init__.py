"""The fused loss: one function, which picks a tuned path or the plain reference."""

from torch import Tensor

from .._likelihood import is_shallow
from .._runtime import is_eager_cpu
from .._sticks import Sticks
from .._targets import Targets
from . import reference, sparse_paths, streaming


def fused_loss(input: Tensor, sticks: Sticks, targets: Targets, sparse: bool = False) -> Tensor:
    """The reduced loss of ``(*, D)`` features, without ever holding rows x K values for large K."""
    if sparse and not targets.is_one_path:
        got = f"label_smoothing={targets.smoothing}" if targets.is_labels else "soft targets"
        raise ValueError(f"sparse=True needs plain labels, because other targets reach every stick; got {got}")
    input = input.reshape(-1, input.shape[-1])
    tree, linear = sticks.tree, sticks.strength is None
    by_path = sparse or (linear and targets.is_one_path and is_shallow(tree))
    tuned = is_eager_cpu(input) and tree.num_sticks > 0
    if by_path and tree.num_sticks > 0:
        losses = (sparse_paths if tuned else reference).losses_by_path(input, sticks, targets, sparse)
    elif tuned and (linear or tree.is_chain) and not targets.requires_grad:
        losses = streaming.losses(input, sticks, targets)
    else:
        losses = reference.losses(input, sticks, targets)
    return targets.reduce(losses)
