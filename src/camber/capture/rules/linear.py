"""Matrix products: nn.Linear, Conv1D of Hugging Face, attention and RNN projections, einsum."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from camber.autograd.graph import Node, kind, saved
from camber.capture.rules.base import RULES, Sorter, Use
from camber.per_sample.inputs import Inputs
from camber.per_sample.linear import Linear
from camber.per_sample.views import StridedView


class Product(Use):
    """A weight times inputs.

    Args:
        matrices: The weight as (G, O, I).
        read_inputs: Reads the node's other operand as (R, G, I).
    """

    label, keeps_factors = "linear", True

    def __init__(
        self, node: Node, row_axis: int, matrices: Tensor, read_inputs: Callable[[], Tensor]
    ) -> None:
        self.row_axes, self._view, self._read = (row_axis,), StridedView.of(matrices), read_inputs
        self._alpha = saved(node, "alpha") if kind(node) in ("Addmm", "Addmv") else 1
        self._kept: dict[int, Inputs] = {}

    def factor(self, cotangent: Tensor, sort: Sorter) -> Linear:
        inputs, like = self._kept.get(sort.samples), sort.workspace.like
        if inputs is None:
            rows = sort(self._read())
            inputs = Inputs.of(rows if self._alpha == 1 else rows.to(like) * self._alpha, like)
            self._kept |= {sort.samples: inputs} if sort.allowance.take(rows.numel()) else {}
        cotangents = cotangent.reshape(*cotangent.shape[:2], *self._view.size[:2])
        return Linear(self._view, sort.workspace, cotangents, inputs, sort.valid, sort.anchor)


def _on_the_right(name: str, node: Node, weight: Tensor) -> Use:
    """inputs @ weight, where the weight is a vector, a matrix or a stack of matrices."""
    if weight.ndim == 3:
        return Product(node, 1, weight.mT, lambda: saved(node, name).transpose(0, 1))
    matrices = weight.t()[None] if weight.ndim == 2 else weight[None, None]
    return Product(node, 0, matrices, lambda: saved(node, name).to_dense()[:, None])


def _on_the_left(node: Node, weight: Tensor) -> Use:
    """weight @ inputs."""
    if weight.ndim == 3:
        return Product(node, 2, weight, lambda: saved(node, "mat2").permute(2, 0, 1))
    return Product(node, 1, weight[None], lambda: saved(node, "mat2").to_dense().T[:, None])


RULES.update(
    {
        ("Addmm", 2): partial(_on_the_right, "mat1"),
        ("Addmv", 2): partial(_on_the_right, "mat"),
        **dict.fromkeys([("Mm", 1), ("Bmm", 1), ("Mv", 1)], partial(_on_the_right, "self")),
        **dict.fromkeys([("Addmm", 1), ("Mm", 0), ("Bmm", 0)], _on_the_left),
    }
)
