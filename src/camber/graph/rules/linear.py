"""Matrix products: nn.Linear, Conv1D of Hugging Face, attention and RNN projections, einsum."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from camber.graph.forms import Inputs, Outer
from camber.graph.place import Place
from camber.graph.rank_one import RankOne, SampleRows
from camber.graph.rules.base import RULES, Grouping, Use
from camber.objective.nodes import Node


class Product(Use):
    """A weight times inputs.

    Args:
        matrices: The weight as (G, O, I).
        inputs: Reads the node's inputs as (R, G, I).
    """

    label, is_structural = "linear", True

    def __init__(
        self, node: Node, row_axis: int, matrices: Tensor, inputs: Callable[[Node], Tensor]
    ) -> None:
        self.node, self.row_axes, self.place = node, (row_axis,), Place.of(matrices)
        self._read = inputs
        self._inputs: Inputs | None = None

    def form(self, cotangent: Tensor, group: Grouping) -> Outer:
        inputs = self._inputs
        if inputs is None:
            grouped, alpha = group(self._read(self.node)), getattr(self.node, "_saved_alpha", 1)
            inputs = Inputs.held(grouped if alpha == 1 else grouped * alpha)
            self._inputs = inputs if group.may_keep(grouped.numel()) else None
        left = cotangent.reshape(*cotangent.shape[:2], *self.place.size[:2])
        return Outer(self.place, left, inputs, group.valid, self.anchor)


class Dense(Product):
    """(R, I) inputs times an (I, O) weight, as nn.Linear has them."""

    def __init__(self, saved: str, node: Node, weight: Tensor) -> None:
        super().__init__(node, 0, weight.t()[None], lambda node: getattr(node, saved)[:, None])
        self._saved = saved

    def form_by_row(self, cotangents: SampleRows, group: Grouping) -> RankOne | None:
        if getattr(self.node, "_saved_alpha", 1) != 1:
            return None
        inputs = group.cast(getattr(self.node, self._saved))
        return RankOne(self.place, cotangents, inputs, self.anchor)


def _on_the_right(saved: str, node: Node, weight: Tensor) -> Use:
    """inputs @ weight, for matrices or for stacks of them."""
    if weight.ndim == 3:
        return Product(node, 1, weight.mT, lambda node: getattr(node, saved).transpose(0, 1))
    if weight.ndim == 2:
        return Dense(saved, node, weight)
    return Product(node, 0, weight[None, None], lambda node: getattr(node, saved)[:, None])


def _on_the_left(node: Node, weight: Tensor) -> Use:
    """weight @ inputs."""
    if weight.ndim == 3:
        return Product(node, 2, weight, lambda node: node._saved_mat2.permute(2, 0, 1))
    return Product(node, 1, weight[None], lambda node: node._saved_mat2.T[:, None])


RULES.update(
    {
        ("Addmm", 2): partial(_on_the_right, "_saved_mat1"),
        ("Addmv", 2): partial(_on_the_right, "_saved_mat"),
        **dict.fromkeys([("Mm", 1), ("Bmm", 1), ("Mv", 1)], partial(_on_the_right, "_saved_self")),
        **dict.fromkeys([("Addmm", 1), ("Mm", 0), ("Bmm", 0)], _on_the_left),
    }
)
