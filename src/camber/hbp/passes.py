"""Passes over an objective's data that see each batch as a chain of stages."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from camber.base.errors import CamberError
from camber.hbp.averaged import Averaged
from camber.hbp.chain import Call, Stage, find_stages, recording
from camber.hbp.derivatives import Derivative, Port, Product
from camber.hbp.factors import Factors, add_factors
from camber.hbp.recursion import Exact, Message, carried
from camber.objective import ranks
from camber.objective.batches import Batch
from camber.objective.evaluation import Piece
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.elementwise import BinaryCrossEntropy
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.links import last_nodes
from camber.objective.losses.softmax import NegativeLogLikelihood
from camber.objective.nodes import Node, kind
from camber.objective.objective import Objective
from camber.objective.parameters import require_one_device
from camber.objective.sweep import Sweep

_LINKS: dict[type, str] = {NegativeLogLikelihood: "LogSoftmax", BinaryCrossEntropy: "Sigmoid"}


@dataclass
class RecordedPiece(Piece):
    """A piece with the module calls that made it."""

    calls: list[Call] = field(default_factory=list)


class ChainSweep(Sweep):
    """A sweep that records module calls.

    Attributes:
        tracks_input: Put the model's input into the graph, so that a skip from it shows.
    """

    tracks_input = False

    def __init__(self, objective: Objective, label: str, *, twice: bool, whole: bool) -> None:
        super().__init__(objective, label, twice=twice, whole=whole)
        require_one_device(objective.model, self.leaves, label)

    def piece(self, batch: Batch, seed: int, *, channels_last: bool = False) -> Piece:
        model = self.objective.model
        with ExitStack() as stack:
            if self.tracks_input and not isinstance(model, torch.jit.ScriptModule):
                stack.enter_context(model.register_forward_pre_hook(_tracked))
            calls = stack.enter_context(recording(model))
            piece = super().piece(batch, seed, channels_last=channels_last)
        return RecordedPiece(**{f.name: getattr(piece, f.name) for f in fields(piece)}, calls=calls)

    def chain(
        self, piece: Piece, rules: Exact | Averaged, residual: str
    ) -> tuple[list[Stage], Message]:
        """A piece's stages, and the message that its loss, not yet normalised, sends them."""
        assert isinstance(piece, RecordedPiece)
        loss = piece.loss
        if self.objective.loss is None:
            raise CamberError(
                "With loss=None there is no output for the loss Hessian to start from. Pass the "
                "loss on its own, or use camber.Hessian(objective).block_diagonal()."
            )
        loss.require_no_bypass()
        if not loss.output.requires_grad:
            return [], Message(None, None)
        self.check_derivatives(piece, second=residual != "zero")
        end, hessian, gradient = loss_derivatives(loss, residual)
        stages = find_stages(piece.calls, None, end, self.parameters)
        matrix = rules.summed(hessian, end, "the loss") if isinstance(rules, Averaged) else hessian
        return stages, Message(matrix, None if residual == "zero" else gradient)

    def summed_factors(self, of_piece: Callable[[Piece], dict[str, Factors]]) -> dict[str, Factors]:
        """One pass: the factors of all batches and ranks, on the objective's scale."""
        group, found = self.objective.group, dict[str, Factors]()

        def work() -> ranks.Sums:
            nonlocal found
            for piece in self.pieces():
                found = add_factors(found, of_piece(piece))
                del piece
            return {} if group is None else _as_sums(found)

        sums = self.run(work)
        if group is not None:
            found = _from_sums(sums, found, group)
        outputs = {id(factors.output): factors.output for factors in found.values()}
        scaled = {key: (self.tally.scale * B).to(self.dtype) for key, B in outputs.items()}
        return {
            name: replace(
                factors,
                output=scaled[id(factors.output)],
                input=None if factors.input is None else factors.input.to(self.dtype),
                root=None if factors.root is None else factors.root.to(self.dtype),
            )
            for name, factors in found.items()
        }


def _tracked(module: nn.Module, args: tuple) -> tuple:
    def track(value: Any) -> Any:
        is_constant = isinstance(value, Tensor) and not value.requires_grad
        if is_constant and value.is_floating_point() and torch.is_grad_enabled():
            return value.detach().requires_grad_().clone()
        return value

    return (*map(track, args[:1]), *args[1:])


def _link_node(loss: BatchLoss) -> Node | None:
    """The model's last log-softmax or sigmoid, if the loss's Hessian accounts for it."""
    is_linked = isinstance(loss, GeneralLoss) and loss.link is not None
    kinds = _LINKS.values() if is_linked else [_LINKS.get(type(loss))]
    return next((node for node in last_nodes(loss.output) if kind(node) in kinds), None)


def loss_derivatives(loss: BatchLoss, residual: str) -> tuple[Port, Product, Tensor]:
    """Where the loss begins, its link included, and its Hessian and gradient there."""
    end = output = Port.of(loss.output)
    gradient = loss.gradient().flatten()

    def in_output(tangent: Tensor) -> Tensor:
        return loss.hessian_times(tangent.view(output.shape)).flatten()

    hessian: Product = in_output
    if (node := _link_node(loss)) is not None:
        before, index = node.next_functions[0]
        form = before._input_metadata[index]
        end = Port(GradientEdge(before, index), torch.Size(form.shape), form.dtype, output.device)
        link = Derivative(output, end, "the loss")
        hessian, gradient = carried(link, in_output, None, "zero"), link.pull(gradient)
    elif isinstance(loss, GeneralLoss) and loss.link is not None and residual == "exact":
        # A log-softmax that is written out stays among the stages, which add its residual.
        return loss_derivatives(loss.without_link(), residual)
    if isinstance(loss, NegativeLogLikelihood) and residual == "exact":
        # `hessian_times` stands in for any log-softmax, whose residual would then count twice.
        total = Derivative(Port.of(loss.total), end, "the loss")
        hessian = carried(total, None, total.output.full(1), "exact")
    return end, hessian, gradient


def _as_sums(found: dict[str, Factors]) -> ranks.Sums:
    sums = {(name, "output"): factors.output for name, factors in found.items()}
    for name, factors in found.items():
        if factors.input is not None:
            sums[name, "input"] = factors.input * factors.rows
            sums[name, "rows"] = factors.input.new_tensor(factors.rows)
    return sums


def _from_sums(sums: ranks.Sums, own: dict[str, Factors], group: Any) -> dict[str, Factors]:
    places = {name: (f.run, f.arrangement, f.bias) for name, f in own.items()}
    places = {name: p for theirs in ranks.gather(group, places) for name, p in theirs.items()}
    return {
        name: Factors(
            run,
            sums[name, "output"],
            sums[name, "input"] / sums[name, "rows"] if (name, "input") in sums else None,
            arrangement=arrangement,
            bias=bias,
        )
        for name, (run, arrangement, bias) in places.items()
    }
