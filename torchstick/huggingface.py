"""Stick-breaking heads in Hugging Face Transformers. Needs the extra ``huggingface``.

A Transformers model applies cross-entropy to what its last layer returns. That would drop a Bayesian head's KL,
and make a tree score every class. So hooks hand the ``labels`` to the head, and put its loss in the model's output.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._bayes.head import BayesianStickBreakingHead
from ._head import StickBreakingHead
from ._swap import find_linear, put_in_place, replace_last_linear
from ._tree.structure import StickTree

__all__ = ["from_pretrained", "head_features", "replace_head"]

Head = StickBreakingHead | BayesianStickBreakingHead


def replace_head(
    model: Any, *, bayesian: bool = False, tree: StickTree | None = None, name: str | None = None, **options: Any
) -> Head:
    """Swap the output layer of a classifier or a language model in place, and return the new head.

    ``logits`` then holds log-probabilities, and ``loss`` the head's own loss of the keyword argument ``labels``.
    ``Trainer``, ``generate`` and ``save_pretrained`` work as before. Load with :func:`from_pretrained`.

    Coupled sticks start from the layer's weights, and linear ones afresh and with biases. A coupled point head shares
    the weights, so tied embeddings stay tied. For any other, ``config.tie_word_embeddings`` becomes False.

    A causal language model in
    training mode that is given ``labels`` returns no ``logits``, which is what makes a tree fast.

    Args:
        model: A ``PreTrainedModel``, whose output layer is an ``nn.Linear`` or a head from an earlier call.
        bayesian: Whether to use a :class:`~torchstick.BayesianStickBreakingHead`. Then call its ``fit`` on
            :func:`head_features`, or pass ``num_data`` and train.
        tree: The head's tree.
        name: The layer's name. By default the output embeddings, or else the last ``nn.Linear``.
        options: The head's other keyword arguments, such as ``sticks``.
    """
    config = model.config
    if getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise ValueError(f"a head needs one class for each row, got problem_type={config.problem_type!r}")
    name = name or getattr(config, "torchstick", {}).get("name") or _name_of(model, model.get_output_embeddings())
    current = None if name is None else model.get_submodule(name)
    # The new head is made aside, so that bad options leave the model as it was.
    if isinstance(current, Head):
        aside = nn.Sequential(_as_linear(current))
    else:
        name, current = find_linear(model, name)
        aside = nn.Sequential(current)
    linear: Any = aside[0]
    head: Head
    if options.get("sticks", "coupled" if bayesian or tree is None else "linear") == "linear":
        kind = BayesianStickBreakingHead if bayesian else StickBreakingHead
        settings = {"sticks": "linear", "device": linear.weight.device, "dtype": linear.weight.dtype, **options}
        head = kind(linear.in_features, linear.out_features, tree=tree, **settings)
    elif bayesian:
        head = BayesianStickBreakingHead.from_softmax(linear, tree=tree, **options)
    else:
        head = replace_last_linear(aside, tree=tree, **options)

    put_in_place(model, current, head.train(current.training))
    if getattr(head, "weight", None) is not linear.weight and model.get_output_embeddings() is head:
        config.tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    config.torchstick = {"name": name, "bayesian": bayesian, **options, "sticks": head.sticks}
    head.register_forward_pre_hook(_keep_features)
    if _take_labels not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_take_labels, with_kwargs=True)
        model.register_forward_hook(_add_loss, always_call=True)
    return head


@torch.no_grad()
def head_features(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """What the head sees of a tokenized ``batch``, for a Bayesian ``fit`` or ``uncertainty``, or to build a tree."""
    seen: list[Tensor] = []
    with _head(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]), prepend=True):
        _head(model).__dict__["_call"] = _Call(skips_logits=model.can_generate())
        model(**{key: value for key, value in batch.items() if key != "labels"})
    return seen[0]


def from_pretrained(model_class: Any, folder: str | PathLike[str], **options: Any) -> Any:
    """Load what ``save_pretrained`` or ``Trainer`` wrote after :func:`replace_head`.

    Args:
        model_class: Such as ``AutoModelForCausalLM``.
        folder: A local folder, with safetensors files.
        options: Those of ``model_class.from_pretrained``.
    """
    from safetensors import safe_open

    if not (files := sorted(Path(folder).glob("model*.safetensors"))):
        raise FileNotFoundError(f"folder must hold model.safetensors or its shards, got {str(folder)!r}")
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)  # its report would list the head's tensors, which are loaded below
    try:
        model, report = model_class.from_pretrained(
            folder, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    finally:
        logger.setLevel(level)
    if not hasattr(model.config, "torchstick"):
        raise ValueError(f"the model in {str(folder)!r} was saved without a torchstick head")
    prefix = model.config.torchstick["name"] + "."
    unloaded = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if others := sorted(key for key in unloaded if not key.startswith(prefix)):
        raise ValueError(f"the model in {str(folder)!r} does not fit {type(model).__name__}: {', '.join(others)}")
    head = replace_head(model, **model.config.torchstick)
    state = (
        {"weight": head.weight} if head.sticks == "coupled" and isinstance(head, StickBreakingHead) else {}
    )  # if tied
    for file in files:
        with safe_open(file, "pt") as tensors:
            keys = [key for key in tensors.keys() if key.startswith(prefix)]  # noqa: SIM118
            state |= {key.removeprefix(prefix): tensors.get_tensor(key) for key in keys}
    head.load_state_dict(state)
    return model


@dataclass
class _Call:
    """What passes between the hooks. It rides on the head, of which each replica of the model has its own."""

    skips_logits: bool
    labels: Tensor | None = None
    items: Tensor | int | None = None  # Trainer's count of the labels in all the accumulated batches
    features: Tensor | None = None


def _take_labels(model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (labels := keywords.get("labels")) is None:
        return args, keywords
    needs_labels = model.config.is_encoder_decoder  # to make the decoder's input
    is_causal = model.can_generate() and not needs_labels
    if is_causal:
        labels = keywords.get("shift_labels", F.pad(labels[..., 1:], (0, 1), value=-100))
    _head(model).__dict__["_call"] = _Call(is_causal and model.training, labels, keywords.get("num_items_in_batch"))
    return args, keywords if needs_labels else {**keywords, "labels": None}


def _keep_features(head: Head, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if (call := head.__dict__.get("_call")) is None:
        return inputs
    call.features = inputs[0]
    return (inputs[0][..., :0, :],) if call.skips_logits else inputs


def _add_loss(model: Any, _: tuple[Any, ...], output: Any) -> Any:
    head = _head(model)
    call = head.__dict__.pop("_call", None)
    if output is None or call is None or call.labels is None:
        return output
    rows = call.features.shape[:-1]
    labels = call.labels.to(call.features.device)
    labels = labels.reshape(rows) if labels.numel() == rows.numel() else labels
    loss = (
        head(call.features, labels) if call.items is None else head(call.features, labels, reduction="sum") / call.items
    )
    if isinstance(output, tuple):
        return (loss, *output[model.config.is_encoder_decoder :])
    return type(output)(**{**output, "loss": loss, **({"logits": None} if call.skips_logits else {})})


def _head(model: Any) -> Head:
    if not hasattr(model.config, "torchstick"):
        raise ValueError("the model has no torchstick head; call replace_head first")
    return model.get_submodule(model.config.torchstick["name"])


def _name_of(model: nn.Module, module: nn.Module | None) -> str | None:
    return next((name for name, each in model.named_modules() if each is module), None)


def _as_linear(head: Head) -> nn.Linear:
    if not isinstance(head, StickBreakingHead) or head.raw_coupling is None or head.raw_coupling.any():
        raise ValueError("only a head that is still a softmax can be replaced; start from the original model")
    linear = nn.Linear(head.in_features, head.num_classes, head.bias is not None, device="meta")
    linear.weight, linear.bias = head.weight, head.bias  # type: ignore[assignment]
    return linear
