"""The recursion H_x = Kᵀ H_z K + Σₖ δₖ ∇²zₖ, and its exact, matrix-free form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from camber.hbp.chain import Stage
from camber.hbp.derivatives import Derivative, Product


@dataclass
class Message:
    """The derivatives of the loss in the tensor between two stages.

    Attributes:
        hessian: A product under `Exact`, and an (F, F) matrix under `Averaged`. `None` is zero.
        gradient: The flat gradient δ, if it is known.
        blocks: The blocks of the later stages' parameters, by name.
    """

    hessian: Any
    gradient: Tensor | None
    blocks: dict[str, Any] = field(default_factory=dict)


class Rules(Protocol):
    """How one stage turns the message at its output into Hessians in its input and parameters."""

    def input(self, stage: Stage, message: Message, residual: str) -> Any: ...

    def parameters(self, stage: Stage, message: Message, residual: str) -> dict[str, Any]: ...


def backpropagate(
    stages: Sequence[Stage], message: Message, rules: Rules, residual: str
) -> Message:
    """Carry a message from the last stage's output to the first stage's input."""
    for stage in reversed(stages):
        blocks = rules.parameters(stage, message, residual) | message.blocks
        if stage.source is None:
            return Message(None, None, blocks)
        gradient = None if message.gradient is None else stage.in_input.vjp(message.gradient)
        message = Message(rules.input(stage, message, residual), gradient, blocks)
    return message


class Exact:
    """The rules without averages: a Hessian is a product with a vector over the whole batch."""

    def input(self, stage: Stage, message: Message, residual: str) -> Product:
        return carried(stage.in_input, message.hessian, message.gradient, residual)

    def parameters(self, stage: Stage, message: Message, residual: str) -> dict[str, Any]:
        return {
            name: carried(stage.in_parameter(name), message.hessian, message.gradient, residual)
            for name in stage.params
        }


def carried(
    derivative: Derivative, hessian: Product | None, gradient: Tensor | None, residual: str
) -> Product:
    """The product with the Hessian in `derivative.source`, from the derivatives in its output."""
    term = derivative.residual(gradient, residual)

    def product(vector: Tensor) -> Tensor:
        if hessian is None:
            result = derivative.source.full(0)
        else:
            result = derivative.vjp(hessian(derivative.jvp(vector)))
        return result if term is None else result + term.product(vector).to(result)

    return product
