"""Finds the logits behind a model's last log-softmax or sigmoid."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from camber.autograd.replacements.overrides import Overriding
from camber.autograd.tensors import versions
from camber.base.errors import CamberError, warn
from camber.laplace.likelihood import BERNOULLI, SOFTMAX

_PROBABILITIES = "probabilities"  # Those of a softmax, which a logarithm must still follow.
_LINKS = {
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid, F.sigmoid, torch.special.expit], BERNOULLI),
    **dict.fromkeys([torch.log_softmax, Tensor.log_softmax, F.log_softmax], SOFTMAX),
    **dict.fromkeys([torch.softmax, Tensor.softmax, F.softmax], _PROBABILITIES),
    torch.special.log_softmax: SOFTMAX,
}
_MOVES = frozenset({
    "__getitem__", "cat", "clone", "concat", "contiguous", "double", "flatten", "flip", "float",
    "index_select", "movedim", "narrow", "permute", "reshape", "reshape_as", "select", "squeeze",
    "stack", "swapaxes", "t", "to", "transpose", "type_as", "unflatten", "unsqueeze", "view",
    "view_as",
})  # fmt: skip
_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


class _Linked(NamedTuple):
    """A tensor whose entries come from a link, and the link's input for each of them."""

    tensor: Tensor
    logits: Tensor
    kind: str
    versions: list[int]


class LinkInputs(Overriding):
    """Notes the input of each link, and moves its entries as the model moves the link's."""

    def __init__(self) -> None:
        super().__init__({})
        self._linked: dict[int, _Linked] = {}

    def _find(self, tensor: Any) -> _Linked | None:
        found = self._linked.get(id(tensor))
        return found if found and versions(found[:2]) == found.versions else None

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call(function, args, kwargs)
        first: Any = args[0] if args else kwargs.get("input")
        name, is_list = getattr(function, "__name__", ""), isinstance(first, list | tuple)
        sources = [own for x in (first if is_list else [first]) if (own := self._find(x))]
        is_whole = len(sources) == (len(first) if is_list else 1)
        kinds = {own.kind for own in sources} if is_whole else set()
        if function in _LINKS:
            self._note(result, first, _LINKS[function])
        elif name == "log" and kinds == {_PROBABILITIES}:
            self._note(result, sources[0].logits, SOFTMAX)
        elif args and len(kinds) == 1 and (name in _MOVES or function in _TRANSPOSES):
            # A view of the result need not be possible for the logits, which have other strides.
            logits = [own.logits.contiguous() if "view" in name else own.logits for own in sources]
            moved = function(logits if is_list else logits[0], *args[1:], **kwargs)
            self._note(result, moved, kinds.pop())
        return result

    def _note(self, tensor: Tensor, logits: Tensor, kind: str) -> None:
        self._linked[id(tensor)] = _Linked(tensor, logits, kind, versions([tensor, logits]))

    def before(self, output: Tensor, kind: str) -> Tensor:
        """The logits of an output. Log-probabilities are logits too, if no others are found."""
        if (found := self._find(output)) and found.kind == kind:
            return found.logits
        if kind == BERNOULLI:
            raise CamberError(
                "camber cannot find the logits before the model's last sigmoid. Have `forward` "
                "return them, and use BCEWithLogitsLoss."
            )
        warn(
            "camber cannot find the logits before the model's log-probabilities, so the means and "
            "variances are of those. For the logits', have `forward` return them."
        )
        return output
