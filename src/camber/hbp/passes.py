"""Passes over an objective's data that see each batch as a chain of stages."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from camber.autograd.graph import Node, kind, outputs
from camber.base.errors import CamberError
from camber.hbp.averaged import Averaged
from camber.hbp.chain import Call, Stage, find_stages, recording
from camber.hbp.derivatives import Derivative, Port, Product
from camber.hbp.factors import Factors, add_factors
from camber.hbp.recursion import Exact, Message, carried
from camber.objective.batches import Batch
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.elementwise import BinaryCrossEntropy
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.links import last_nodes
from camber.objective.losses.softmax import NegativeLogLikelihood
from camber.objective.objective import Objective
from camber.objective.parameters import require_one_device
from camber.runtime import ranks
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan

_LINKS: dict[type, str] = {NegativeLogLikelihood: "LogSoftmax", BinaryCrossEntropy: "Sigmoid"}


@contextmanager
def _recording_calls(tracks_input: bool, model: nn.Module, batch: Batch) -> Iterator[list[Call]]:
    with ExitStack() as stack:
        if tracks_input and not isinstance(model, torch.jit.ScriptModule):
            stack.enter_context(model.register_forward_pre_hook(_tracked))
        yield stack.enter_context(recording(model))


class ChainPasses(Passes):
    """Passes whose micro-batches have the calls of the model's modules as their `notes`.

    Args:
        tracks_input: Put the model's input into the graph, so that a skip from it shows.
    """

    def __init__(
        self, objective: Objective, label: str, *, whole_batches: bool, tracks_input: bool = False
    ) -> None:
        record = partial(_recording_calls, tracks_input)
        plan = Plan.of(objective, label, order=2, whole_batches=whole_batches, record=record)
        require_one_device(objective.model, plan.leaves, label)
        super().__init__(objective, plan)
        self._checks = DerivativeChecks(self.evaluator)

    def chain(
        self, micro_batch: MicroBatch, rules: Exact | Averaged, residual: str
    ) -> tuple[list[Stage], Message]:
        """A micro-batch's stages, and the message that its summed loss sends them."""
        loss = micro_batch.loss
        if self.objective.loss is None:
            raise CamberError(
                "With loss=None there is no output for the loss Hessian to start from. Pass the "
                "loss on its own, or use camber.Hessian(objective).block_diagonal()."
            )
        loss.require_no_bypass()
        if not loss.output.requires_grad:
            return [], Message(None, None)
        if residual == "zero":
            self._checks.jacobian(micro_batch.graph)
        else:
            self._checks.custom_functions(micro_batch)
        end, hessian, gradient = loss_derivatives(loss, residual)
        stages = find_stages(micro_batch.notes, None, end, self.plan.parameters)
        matrix = rules.summed(hessian, end, "the loss") if isinstance(rules, Averaged) else hessian
        return stages, Message(matrix, None if residual == "zero" else gradient)

    def summed_factors(
        self, run: Callable[[Callable[[Iterable[dict[str, Factors]]], ranks.Sums]], Any]
    ) -> dict[str, Factors]:
        """The factors of all batches and ranks, on the objective's scale.

        Args:
            run: Makes one pass as `Passes.run` does, over the factors of each micro-batch.
        """
        group, found, dtype = self.objective.group, dict[str, Factors](), self.plan.like.dtype

        def work(data: Iterable[dict[str, Factors]]) -> ranks.Sums:
            nonlocal found
            for factors in data:
                found = add_factors(found, factors)
            return {} if group is None else _as_sums(found)

        sums, counts = run(work)
        counts.require_linear(self.plan.label)
        if group is not None:
            found = _from_sums(sums, found, group)
        distinct = {id(factors.output): factors.output for factors in found.values()}
        scaled = {key: (counts.scale * B).to(dtype) for key, B in distinct.items()}
        return {
            name: replace(
                factors,
                output=scaled[id(factors.output)],
                input=None if factors.input is None else factors.input.to(dtype),
                root=None if factors.root is None else factors.root.to(dtype),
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
        form = outputs(before)[index]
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
