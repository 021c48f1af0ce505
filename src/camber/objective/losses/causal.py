"""The loss of a causal language model."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from camber.base.errors import InvalidArgument, require_choice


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
        following = F.pad(
            labels[:, 1:], (0, 1), value=self.ignore_index
        )  # the logits stay uncopied
        return F.cross_entropy(
            logits.flatten(0, 1),
            following.flatten(),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )
