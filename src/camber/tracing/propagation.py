"""The label of an operation's result, from the labels of its operands."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from camber.autograd.dispatch import Call
from camber.tracing.axis_rules import INDEXING, REDUCTIONS, Query, rule_for
from camber.tracing.labels import Axis, Label, Mixed, One


class Operand(NamedTuple):
    """A tensor that an operation takes, the position of its argument, and its label."""

    position: int
    tensor: Tensor
    label: Label | None


def propagate(
    call: Call, operands: Sequence[Operand], result: Tensor, samples: int
) -> Label | None:
    """`None` if no operand depends on a sample."""
    labelled = [operand for operand in operands if operand.label is not None]
    if not labelled:
        return None
    name, rule, first = call.operation.name, rule_for(call), labelled[0].label
    if isinstance(first, One) and all(operand.label == first for operand in labelled):
        return first
    if rule is None:
        return Mixed(f"camber cannot follow them through {name}")
    if mixed := [operand for operand in labelled if isinstance(operand.label, Mixed)]:
        return max((_passed_on(name, operand) for operand in mixed), key=lambda m: m.is_certain)
    if name in ("cat", "stack") and (joined := _joined(call, operands, result, samples)):
        return joined
    found, varying = set(), [operand.tensor for operand in labelled]
    for position, tensor, label in labelled:
        if not isinstance(label, Axis):
            return Mixed(f"{name} combines one sample with others")
        dim = rule(Query(call, position, tensor, label.dim, result, varying))
        if dim is None or not 0 <= dim < result.ndim:
            return Mixed(f"{name} runs over the samples", is_certain=name in REDUCTIONS)
        # Whole cycles through the samples may be put one behind the other.
        may_grow = name == "repeat" or (name == "cat" and len(labelled) == len(operands))
        if not (result.shape[dim] == tensor.shape[label.dim] or may_grow):
            return Mixed(f"{name} changes the number of samples")
        found.add(Axis(dim, label.inner))
    return found.pop() if len(found) == 1 else Mixed(f"{name} pairs each sample with the others")


def _passed_on(name: str, operand: Operand) -> Mixed:
    """The label of a mixed operand. An index may only reorder the samples, so it is not certain."""
    assert isinstance(operand.label, Mixed)
    is_index = name in INDEXING and not operand.tensor.is_floating_point()
    return Mixed(operand.label.cause) if is_index else operand.label


def _joined(call: Call, operands: Sequence[Operand], result: Tensor, samples: int) -> Axis | None:
    """The result of a loop over the samples, if it has one tensor of one shape for each in turn."""
    in_turn = [operand.label for operand in operands] == list(map(One, range(samples)))
    if not in_turn or len({operand.tensor.shape for operand in operands}) > 1:
        return None
    dim = call["dim"] % result.ndim
    return Axis(dim, result.shape[dim] // samples)
