"""The loss of a causal language model."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from camber.autograd.replacements.overrides import Overriding
from camber.base.errors import CamberError, InvalidArgument, require_choice


class CausalLMLoss(nn.Module):
    """Cross-entropy of each next token: position t of the logits predicts label t + 1.

    Args:
        ignore_index: The label of positions that do not count, such as padding.
        reduction: `"mean"` over the tokens that count, or `"sum"`.
    """

    def __init__(
        self, *, ignore_index: int = -100, reduction: Literal["mean", "sum"] = "mean"
    ) -> None:
        super().__init__()
        require_choice("reduction", reduction, ("mean", "sum"))
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Takes (N, T, C) logits and the (N, T) labels, not shifted."""
        if not isinstance(labels, Tensor) or logits.shape[:-1] != labels.shape or labels.ndim != 2:
            raise InvalidArgument(
                "CausalLMLoss needs logits of shape (N, T, C) and (N, T) labels. Give each "
                "batch `labels`: its input_ids, with -100 at the padding."
            )
        # Shifting the labels, and not the logits, saves a copy of the largest tensor.
        following = F.pad(labels[:, 1:], (0, 1), value=self.ignore_index)
        return F.cross_entropy(
            logits.flatten(0, 1),
            following.flatten(),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )


_TEXT_INPUTS = {"input_ids", "labels", "attention_mask", "position_ids", "token_type_ids"}
_shifts_labels: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def require_shifted_labels(
    model: nn.Module, batch: Mapping[str, Any], *, makes_inputs_from_labels: bool
) -> None:
    """Refuses `CausalLMLoss` for a Hugging Face model whose position t predicts label t."""
    is_hugging_face = type(model).__module__.startswith(("transformers.", "peft."))
    if (
        is_hugging_face
        and model not in _shifts_labels
        and {"input_ids"} <= set(batch) <= _TEXT_INPUTS
    ):
        _shifts_labels[model] = makes_inputs_from_labels or own_loss_shifts(
            model, batch["input_ids"]
        )
    if makes_inputs_from_labels or not _shifts_labels.get(model, True):
        raise CamberError(
            f"CausalLMLoss shifts the labels by one position, and {type(model).__name__}'s own "
            "loss does not. Pass no loss, so that the model's own serves."
        )


def own_loss_shifts(model: nn.Module, like: Tensor) -> bool:
    """Runs the model on three tokens, and looks at the targets that it gives its cross-entropy."""
    tokens, seen = torch.tensor([[0, 1, 0]], device=like.device), list[list[int]]()

    def note(input: Tensor, target: Tensor, **options: Any) -> Tensor:
        seen.append(target.flatten().tolist())
        return F.cross_entropy(input, target, **options)

    if "labels" in inspect.signature(model.forward).parameters:
        with torch.no_grad(), Overriding({F.cross_entropy: note}):
            model(input_ids=tokens, labels=tokens)
    return not any(targets[-3:] == [0, 1, 0] for targets in seen)
