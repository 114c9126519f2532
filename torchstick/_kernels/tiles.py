"""The loss and its gradient for one cache-sized tile of scores, derived by hand and mostly in place."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._likelihood import row_losses, softplus
from .._sticks import couple
from .._targets import Targets
from .._tree.scans import take
from .._tree.structure import StickTree


def loss_and_gradient_(
    scores: Tensor,
    strength: Tensor | None,
    tree: StickTree,
    targets: Targets,
    upstream: Tensor | None,
    grad_strength: Tensor | None,
) -> Tensor:
    """Return the row losses, overwrite ``scores`` with their gradient, and add to ``grad_strength``.

    The fast formulas assume finite scores and no underflow. A tile that breaks either goes through autograd.
    """
    if strength is None:
        losses, grad = _binomial(scores, tree, targets, upstream)
        if losses.isfinite().all():
            scores[:, : grad.shape[1]] = grad
            scores[:, grad.shape[1] :] = 0
            return losses
    elif (losses := _coupled_chain_(scores, strength, tree, targets, upstream, grad_strength)) is not None:
        return losses
    return _by_autograd_(scores, strength, tree, targets, upstream, grad_strength)


def _reach(tree: StickTree, targets: Targets) -> int:
    """How many of the first sticks the targets touch."""
    if tree.is_chain and targets.is_one_path:
        return min(int(tree._position[targets.values].max()) + 1, tree.num_sticks)
    return tree.num_sticks


def _binomial(logits: Tensor, tree: StickTree, targets: Targets, upstream: Tensor | None) -> tuple[Tensor, Tensor]:
    """Row losses, and their gradient for the sticks that the targets touch."""
    if tree.is_chain and targets.is_one_path:
        losses, grad = _labelled_chain(logits[:, : _reach(tree, targets)], tree._position[targets.values, None])
        if targets.class_weight is not None:
            weight = targets.row_weight(logits.dtype)
            losses, grad = losses * weight, grad.mul_(weight[:, None])
    else:
        left, right = targets.branch_mass(tree, logits.dtype)
        shared = softplus(logits.abs().neg_())  # softplus(±ν) = relu(±ν) + softplus(-|ν|)
        reached = left + right
        losses = shared.mul_(reached).addcmul_(right, logits.relu()).addcmul_(left, logits.neg().relu_()).sum(1)
        grad = logits.sigmoid().mul_(reached).sub_(left)
    return losses, grad if upstream is None else grad.mul_(upstream)


def _labelled_chain(logits: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """A label goes right at every stick before its position and left there; later sticks cost nothing."""
    width = logits.shape[1]
    # Each row of this mask is a window on one vector, which is far cheaper than a comparison per element.
    windows = F.pad(logits.new_zeros(width + 1), (0, width), value=-math.inf).unfold(0, width, 1)
    signed = windows.index_select(0, width - position[:, 0]).add_(logits)
    last, turn = position.clamp(max=width - 1), torch.where(position < width, -1, 1)
    signed.scatter_(1, last, signed.gather(1, last) * turn)
    losses, grad = softplus(signed).sum(1), signed.sigmoid_()
    return losses, grad.scatter_(1, last, grad.gather(1, last) * turn)


def _coupled_chain_(
    scores: Tensor,
    strength: Tensor,
    tree: StickTree,
    targets: Targets,
    upstream: Tensor | None,
    grad_strength: Tensor | None,
) -> Tensor | None:
    """``couple`` on a chain by a shifted cumulative sum. Returns None, and changes nothing, if that is unsafe.

    With e = exp(η - max η) and T_k = Σ_{j>k} e_j, the log-odds' gradient g gives the scores
    g_j - e_j Σ_{k<j} c_k g_k / T_k. Past the last stick touched, only the total of e matters.
    """
    width = _reach(tree, targets)
    strength = strength[:width]
    size = torch.arange(tree.num_sticks, tree.num_sticks - width, -1, dtype=scores.dtype, device="cpu")
    in_order = bool((tree.order.diff() == 1).all())
    ordered = scores if in_order else take(scores, tree.order)
    peak = ordered.amax(1, keepdim=True)
    shares = (ordered - peak).mul_(1 / math.log(2)).exp2_()  # exp2 is vectorised on every CPU
    later = shares[:, 1 : width + 1].flip(1)
    later[:, 0] += shares[:, width + 1 :].sum(1)
    if not later[:, 0].min() > torch.finfo(scores.dtype).tiny * 1e10:
        return None
    later = later.cumsum_(1).flip(1)
    log_mean = (later / size).log_().add_(peak)
    logits = (ordered[:, :width] - size.log()).addcmul_(log_mean, strength, value=-1)
    losses, grad = _binomial(logits, tree, targets, upstream)
    pull = torch.div(grad, later, out=later).mul_(-strength).cumsum_(1)
    if not (losses + pull[:, -1]).isfinite().all():
        return None
    if grad_strength is not None:
        grad_strength[:width] -= log_mean.mul_(grad).sum(0)
    ordered[:, 0] = 0
    torch.mul(shares[:, 1 : width + 1], pull, out=ordered[:, 1 : width + 1])
    torch.mul(shares[:, width + 1 :], pull[:, -1:], out=ordered[:, width + 1 :])
    ordered[:, :width] += grad
    if not in_order:
        scores.copy_(take(ordered, tree._position))
    return losses


def _by_autograd_(
    scores: Tensor,
    strength: Tensor | None,
    tree: StickTree,
    targets: Targets,
    upstream: Tensor | None,
    grad_strength: Tensor | None,
) -> Tensor:
    def forward(scores: Tensor, strength: Tensor | None = None) -> Tensor:
        if strength is None:
            return row_losses(tree, F.pad(scores, (0, tree.num_sticks - scores.shape[1])), targets)
        return row_losses(tree, couple(tree, scores, strength), targets)

    with torch.inference_mode(False), torch.enable_grad():
        leaves = [leaf.detach().clone().requires_grad_() for leaf in (scores, strength) if leaf is not None]
        losses = forward(*leaves)
        grads = torch.autograd.grad(losses, leaves, torch.ones_like(losses) if upstream is None else upstream[:, 0])
    scores.copy_(grads[0])
    if grad_strength is not None:
        grad_strength += grads[1]
    return losses.detach()
