"""Recognises the calls of known losses, wherever the user's code makes them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from camber.autograd.graph import COPIES, REARRANGEMENTS, RESHAPES, kind
from camber.autograd.hooks import has_node_hook
from camber.autograd.modules import forward_hooks, gradient_hooks
from camber.autograd.replacements.overrides import Overrides, Overriding
from camber.autograd.tensors import versions
from camber.objective.losses import elementwise, softmax
from camber.objective.losses.base import KnownLoss, folded_owner

KNOWN: dict[Callable[..., Tensor], type[KnownLoss]] = {
    F.cross_entropy: softmax.CrossEntropy,
    F.nll_loss: softmax.NegativeLogLikelihood,
    F.mse_loss: elementwise.SquaredError,
    F.binary_cross_entropy: elementwise.BinaryCrossEntropy,
    F.binary_cross_entropy_with_logits: elementwise.BinaryCrossEntropyWithLogits,
}
# As an objective's `loss` these are general ones. In a model they must show its output.
_REGRESSIONS = (F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_ELEMENTWISE = (*_REGRESSIONS, F.soft_margin_loss, F.poisson_nll_loss, F.kl_div)
_KEEPING_ORDER = frozenset({
    "__get__", "__len__", "size", "dim", "view", "reshape", "flatten", "squeeze", "unsqueeze",
    "contiguous", "to", "float", "double", "long",
})  # fmt: skip
_OPTIONS = {function: set(inspect.signature(cls).parameters) for function, cls in KNOWN.items()}
_OPTIONS |= {function: {"beta", "delta"} for function in _REGRESSIONS}


def is_bare(loss: Any) -> bool:
    """Whether calling the loss runs none of the user's code, and so needs no isolation."""
    known = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MSELoss, nn.BCELoss, nn.BCEWithLogitsLoss)
    return type(loss) in known and not forward_hooks(loss)


class LossCall(NamedTuple):
    """One call of a known loss.

    Attributes:
        value: What the user's code got.
        others: The target, and any tensors of weights.
        anchor: The value, in a tensor that the user's code cannot write to.
        picked: A tensor and a mask, if the input is `tensor[mask]`.
        versions: Those of the input and the others, at the time of the call.
    """

    value: Tensor
    loss: KnownLoss
    others: list[Tensor]
    anchor: Tensor
    picked: tuple[Tensor, Tensor] | None
    versions: list[int]

    @property
    def is_intact(self) -> bool:
        return versions([self.loss.output, *self.others]) == self.versions

    @property
    def inputs(self) -> list[Tensor]:
        """The output, and the other tensors whose rows go with its rows."""
        return list(self.picked or (self.loss.output, *self.others))

    def owner(self, samples: int) -> Tensor | None:
        """The sample of each row of the input, if the output has its rows sample by sample."""
        owner = folded_owner(self.inputs[0], samples)
        if owner is None or self.picked is None:
            return owner
        return owner[self.picked[1].nonzero()[:, 0].to(owner.device)]


class Recorder(Overriding):
    """Evaluates known losses term by term, and notes each call.

    Args:
        in_model: Whether the model computes the loss, and so may combine calls or pick rows.

    Attributes:
        called: Every function that was called while it was active as a context.
        only_rearranged: Whether those but known losses computed nothing, and kept all rows.
    """

    def __init__(self, *, in_model: bool = False) -> None:
        super().__init__({})
        self._in_model, self._picked = in_model, WeakIdKeyDictionary()
        self._differentiated: list[Any] = []
        self.calls: list[LossCall] = []
        self.called: set[Any] = set()
        self.only_rearranged = True
        self._counts: set[float] = set()

    def overrides(self) -> Overrides:
        """For recording the known losses alone, without entering it as a context."""
        functions = [*KNOWN, *(_REGRESSIONS if self._in_model else ())]
        table: Overrides = {function: partial(self._call, function) for function in functions}
        return table | ({Tensor.__getitem__: self._pick} if self._in_model else {})

    def _pick(self, tensor: Tensor, index: Any) -> Tensor:
        result = tensor[index]
        if isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim:
            self._picked[result] = tensor, index
        return result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.called.add(function)
        if function in _ELEMENTWISE and kwargs.get("reduction") == "mean":
            self._counts.add(
                _divisor(args[0], args[1], kwargs.get("weight") if function is F.l1_loss else None)
            )
        elif function is torch.autograd.grad:
            self._differentiated += args[1]
        if function in KNOWN:
            return self._call(function, *args, **kwargs)
        result = function(*args, **kwargs)
        self.only_rearranged &= _keeps_rows(getattr(function, "__name__", ""), args, result)
        return result

    def differentiates_model(self, outputs: list[Tensor]) -> bool:
        """Whether the loss took a derivative in anything but its outputs, as a PINN's may."""
        return any(all(x is not output for output in outputs) for x in self._differentiated)

    def _call(
        self, function: Callable[..., Tensor], input: Tensor, target: Tensor, **options: Any
    ) -> Tensor:
        given = {name: value for name, value in options.items() if value is not None}
        reduction = given.pop("reduction", "mean")
        is_symmetric = self._in_model and function in (F.mse_loss, *_REGRESSIONS)
        if is_symmetric and target.requires_grad and not input.requires_grad:
            input, target = target, input
        is_unreduced = self._in_model and reduction == "none" and input.ndim > 0
        understood = (is_unreduced or reduction in ("mean", "sum")) and set(given) <= _OPTIONS[
            function
        ]
        if understood:
            input, target = _with_batch_axis(function, input, target)
        if not (understood and KNOWN.get(function, elementwise.Regression).accepts(input, target)):
            if reduction == "mean" and not input.numel():  # A mask has left no row.
                self._counts.add(0)
            return function(input, target, **options)
        build: Callable[..., KnownLoss] = KNOWN.get(function) or partial(
            elementwise.Regression, function
        )
        loss = build(input, target, **given)
        loss.reduction = reduction
        if is_unreduced:
            is_widened = torch.is_autocast_enabled(input.device.type)
            value = loss.values.to(loss.values.dtype if is_widened else input.dtype, copy=True)
        else:
            value = loss.total / (loss.weight or 1) if reduction == "mean" else loss.total.clone()
        others = [item for item in (target, *given.values()) if isinstance(item, Tensor)]
        anchor = value
        if self._in_model:
            # The graph must show how the value is used, also where no parameter is behind it.
            anchor = value if value.requires_grad else value.requires_grad_().clone()
            value = anchor.clone()
        picked = None if any(versions([input])) else self._picked.get(input)
        self.calls.append(LossCall(value, loss, others, anchor, picked, versions([input, *others])))
        return value

    def source_of(self, value: Any) -> LossCall | None:
        """The call that returned `value`, unless its tensors were hooked or written to since."""
        found = next((call for call in self.calls if call.value is value), None)
        if not found or value.ndim or not found.is_intact or any(versions([value])):
            return None
        is_hooked = gradient_hooks(value) or (value.grad_fn and has_node_hook(value.grad_fn))
        return None if is_hooked else found

    def behind(self, value: Any) -> list[LossCall]:
        """The calls that a model's loss may be made of."""
        if source := self.source_of(value):
            return [source]
        return self.calls if isinstance(value, Tensor) and not value.ndim else []

    def weight(self) -> float | None:
        """What the recorded means divide by, if there are some and they agree."""
        weights = {call.loss.weight for call in self.calls if call.loss.reduction == "mean"}
        weights |= self._counts
        return weights.pop() if len(weights) == 1 else None


def _with_batch_axis(function: Any, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a batch of one the axis that `squeeze()` has taken, if PyTorch accepts it without."""
    if function in (F.cross_entropy, F.nll_loss):
        is_squeezed = input.ndim == 1 and not target.ndim
        return (input[None], target[None]) if is_squeezed else (input, target)
    if function in (F.mse_loss, *_REGRESSIONS):  # These broadcast.
        if target.shape == (1, *input.shape):
            return input[None], target
        if input.shape == (1, *target.shape):
            return input, target[None]
    return (input[None], target[None]) if input.ndim == target.ndim == 0 else (input, target)


def _keeps_rows(name: str, args: Any, result: Any) -> bool:
    """Whether a call only moves entries, and neither picks, adds nor turns rows."""
    if name == "__getitem__":
        first, *others = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
        is_plain = all(isinstance(x, slice | int | None) for x in others)
        is_whole = isinstance(first, slice) and first == slice(None)
        return is_plain and (is_whole or (first is ... and len(others) < args[0].ndim))
    if name in ("transpose", "permute") and args and result.ndim:
        return bool(result.stride(0) == args[0].stride(0) and len(result) == len(args[0]))
    if name == "pad" and len(args) > 1:
        return bool(len(args[1]) < 2 * args[0].ndim)
    return name in _KEEPING_ORDER


def _divisor(input: Tensor, target: Tensor, weight: Tensor | None) -> float:
    """What the mean of an elementwise loss divides by."""
    entries = torch.broadcast_shapes(input.shape, target.shape).numel()
    return float(entries if weight is None else weight.detach().sum())


class _Reached(Exception):
    """Carries the input of the known loss out of the user's function."""


def trace_rows(
    rerun: Callable[[Tensor, Overrides], None], output: Tensor, input: Tensor, samples: int
) -> tuple[bool, Tensor | None]:
    """Whether a loss only rearranged `output` into a known loss's `input`, and the rows' samples.

    Args:
        rerun: Calls the loss on another output, under some overrides. That output holds the number
            of each entry's sample, which then shows where the entry goes.
    """
    owner = folded_owner(output, samples)
    if input is output:
        return True, owner
    node, in_order = input.grad_fn, True
    while node is not output.grad_fn:
        if node is None or kind(node) not in REARRANGEMENTS | {"Index"}:
            return False, None
        in_order &= kind(node) in RESHAPES | COPIES
        node = node.next_functions[0][0]
    if node is not None and samples == 1:  # Its output may have lost the axis of the samples.
        return True, folded_owner(input, samples)
    if node is None or owner is None:
        return node is not None, None
    if in_order:
        owner = folded_owner(input, samples)
        return owner is not None, owner

    def stop(marked: Tensor, *args: Any, **kwargs: Any) -> None:
        found.append(marked)
        raise _Reached

    found: list[Tensor] = []
    marks = torch.empty_like(output, dtype=torch.float32, requires_grad=False)
    marks.copy_(owner.view(-1, *[1] * (output.ndim - 1)))
    with suppress(_Reached):
        rerun(marks, dict.fromkeys(KNOWN, stop))
    if not found or found[0].shape != input.shape or found[0].element_size() < 4 or not len(input):
        return False, None
    lowest, highest = found[0].reshape(len(input), -1).aminmax(dim=1)
    return torch.equal(lowest, highest), lowest.long()
