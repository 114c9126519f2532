"""A module that owns a tree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .structure import StickTree, resolve_tree


class TreeModule(nn.Module):
    """Moves ``self.tree`` with the module, and saves it as ``tree.order`` and ``tree.spans``.

    The tree is no buffer: a buffer would lose its values on the meta device, be broadcast by DDP at
    every step, and be overwritten in place while other layers share it.
    """

    tree: StickTree

    def __init__(self, tree: StickTree | None, num_classes: int, device: torch.device | str | None) -> None:
        super().__init__()
        self.tree = resolve_tree(tree, num_classes, torch.device("cpu"), "num_classes", f"= {num_classes}")
        self._move_tree(torch.empty(0, device=device).device)

    @property
    def num_classes(self) -> int:
        return self.tree.num_classes

    def _move_tree(self, device: torch.device) -> None:
        if device.type != "meta":
            self.tree = self.tree.to(device)

    def _follow_state(self) -> None:
        self._move_tree(next(iter([*self.parameters(), *self.buffers()])).device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TreeModule":
        super()._apply(fn, recurse)
        self._follow_state()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "tree.order"] = self.tree.order.clone()
        destination[prefix + "tree.spans"] = self.tree.spans.clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the tree and the module's own tensors together or not at all: each is useless without the other."""
        keys = [prefix + "tree.order", prefix + "tree.spans"]
        absent = [key for key in keys if key not in state_dict]
        missing_keys += absent
        try:
            tree = self.tree if absent else StickTree.from_spans(*(state_dict[key] for key in keys))
            self._check_fits(tree, state_dict, prefix)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {prefix.rstrip('.') or type(self).__name__}: {error}")
            return
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        self.tree = tree
        self._follow_state()

    def _check_fits(self, tree: StickTree, state_dict: dict[str, Any], prefix: str) -> None:
        if tree.num_classes != self.num_classes:
            raise ValueError(f"the saved tree has {tree.num_classes} classes, not {self.num_classes}")
        for name, own in [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]:
            saved = state_dict.get(prefix + name, own)
            if saved.shape != own.shape:
                raise ValueError(
                    f"the saved {name} has shape {tuple(saved.shape)}, not {tuple(own.shape)}; "
                    "build the layer with the sizes and options of the saved one"
                )
