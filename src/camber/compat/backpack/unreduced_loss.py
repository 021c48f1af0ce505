"""Each sample's loss as an attribute of the batch loss, as backobs provides it for DeepOBS."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camber.base.errors import CamberError, InvalidArgument
from camber.compat.backpack.recording import extend


def extend_with_access_unreduced_loss(
    tproblem: Any, savefield: str = "_unreduced_loss", detach: bool = False, debug: bool = False
) -> Any:
    """Extends a loss or a test problem, so that each batch loss also carries its unreduced values.

    They are what `reduction="none"` gives: (N,) for classification, without the mean's 1/N.

    Args:
        tproblem: A loss module with a `reduction`; or a problem that is set up, with a model `net`
            and a `loss_function(reduction=...)` that builds its loss. It is changed and returned.
        savefield: The name of the attribute.
        detach: Whether the values come without a graph.
        debug: As for `extend`.
    """
    attach = _Attach(savefield, detach)
    if isinstance(tproblem, nn.Module) and hasattr(tproblem, "reduction"):
        return attach.to(extend(tproblem, debug))
    if not isinstance(getattr(tproblem, "net", None), nn.Module) or not callable(
        getattr(tproblem, "loss_function", None)
    ):
        raise InvalidArgument(
            "Pass a loss module with a `reduction`, or a test problem with `net` and "
            f"`loss_function` after its set_up(), not this {type(tproblem).__name__}."
        )
    groups = getattr(tproblem, "regularization_groups", None) or {}
    strengths = [getattr(tproblem, name, None) for name in ("_l2_reg", "_weight_decay")]
    if any(strengths) or any(strength and members for strength, members in groups.items()):
        raise CamberError(
            "This problem has an L2 penalty, which is no part of any sample's loss. Build it "
            "with l2_reg=0, or use camber.Objective(..., penalty=...)."
        )
    extend(tproblem.net, debug)
    build = tproblem.loss_function
    if isinstance(build, nn.Module):
        extend_with_access_unreduced_loss(build, savefield, detach, debug)
    else:
        tproblem.loss_function = lambda *args, **kwargs: attach.to(extend(build(*args, **kwargs)))
    if hasattr(tproblem, "get_batch_loss_and_accuracy_func"):
        # DeepOBS adds a penalty of zero by default, and that sum is a tensor without the attribute.
        tproblem.get_batch_loss_and_accuracy_func = _WithoutPenalty(
            tproblem.get_batch_loss_and_accuracy_func
        )
    return tproblem


@dataclass(frozen=True)
class _WithoutPenalty:
    function: Any

    def __call__(
        self, reduction: str = "mean", add_regularization_if_available: bool = True
    ) -> Any:
        return self.function(reduction=reduction, add_regularization_if_available=False)


@dataclass(frozen=True)
class _Attach:
    savefield: str
    detach: bool

    def to(self, loss: nn.Module) -> nn.Module:
        attached = vars(loss).setdefault("_camber_unreduced", set())
        if self not in attached:
            attached.add(self)
            loss.register_forward_hook(self, with_kwargs=True)
        return loss

    def __call__(self, loss: nn.Module, args: Any, kwargs: dict[str, Any], value: Tensor) -> None:
        unreduced: Any = copy.copy(loss)
        unreduced.reduction = "none"
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.detach):
            setattr(value, self.savefield, unreduced.forward(*args, **kwargs))
