"""Passes over an objective's data that see each micro-batch as a chain of stages."""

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
from camber.linalg.kronecker.block import KroneckerBlock
from camber.objective.batches import Batch
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.elementwise import BinaryCrossEntropy
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.links import last_nodes
from camber.objective.losses.softmax import NegativeLogLikelihood
from camber.objective.objective import Objective
from camber.objective.parameters import require_one_device
from camber.per_sample.input_factor import InputFactor
from camber.per_sample.moments import SecondMoment
from camber.runtime import ranks
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.padding import attention_masks
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan

_LINKS: dict[type, str] = {NegativeLogLikelihood: "LogSoftmax", BinaryCrossEntropy: "Sigmoid"}


@contextmanager
def _recording_calls(
    tracks_input: bool, refuses_padding: bool, model: nn.Module, batch: Batch
) -> Iterator[list[Call]]:
    with ExitStack() as stack:
        masks = stack.enter_context(attention_masks(model, batch)) if refuses_padding else []
        if tracks_input and not isinstance(model, torch.jit.ScriptModule):
            stack.enter_context(model.register_forward_pre_hook(_tracked))
        yield stack.enter_context(recording(model))
    # An empty mask stands for several that differ.
    if not all(mask.numel() and mask.all() for mask in masks):
        raise CamberError("KFRA's batch averages cannot leave padding out. Use KFLR.")


class ChainPasses(Passes):
    """Passes whose micro-batches have the calls of the model's modules as their `notes`.

    Args:
        whole_batches: Never split a batch, as its averages would change.
        tracks_input: Put the model's input into the graph, so that a skip connection from it shows.
        refuses_padding: Raise if an `attention_mask` has zeros.
    """

    def __init__(
        self,
        objective: Objective,
        label: str,
        *,
        whole_batches: bool,
        tracks_input: bool = False,
        refuses_padding: bool = False,
    ) -> None:
        record = partial(_recording_calls, tracks_input, refuses_padding)
        plan = Plan.of(objective, label, order=2, whole_batches=whole_batches, record=record)
        require_one_device(objective.model, plan.leaves, label)
        super().__init__(objective, plan)
        self._checks = DerivativeChecks(self.evaluator)

    def chain(
        self, micro_batch: MicroBatch, rules: Exact | Averaged, residual: str
    ) -> tuple[list[Stage], Message]:
        """A micro-batch's stages, and the derivatives of its summed loss in their output."""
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
            self._checks.hessian(micro_batch)
        end, hessian, gradient = loss_derivatives(loss, residual)
        stages = find_stages(micro_batch.notes, None, end, self.plan.parameters)
        matrix = rules.summed(hessian, end, "the loss") if isinstance(rules, Averaged) else hessian
        return stages, Message(matrix, None if residual == "zero" else gradient)

    def summed_blocks(
        self, run: Callable[[Callable[[Iterable[dict[str, Factors]]], ranks.Sums]], Any]
    ) -> dict[str, KroneckerBlock]:
        """The Kronecker blocks of all batches and ranks, on the objective's scale.

        Args:
            run: Like `Passes.run`, but its `work` gets the factors of each micro-batch.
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
            name: replace(factors, output=scaled[id(factors.output)]).block()
            for name, factors in found.items()
        }


def _tracked(module: nn.Module, args: tuple) -> tuple:
    """A forward pre-hook that makes the first argument require grad."""

    def track(value: Any) -> Any:
        is_constant = isinstance(value, Tensor) and not value.requires_grad
        if is_constant and value.is_floating_point() and torch.is_grad_enabled():
            return value.detach().requires_grad_().clone()
        return value

    return (*map(track, args[:1]), *args[1:])


def _link_node(loss: BatchLoss) -> Node | None:
    """The model's last log-softmax or sigmoid, if `loss.hessian_times` already includes it."""
    is_linked = isinstance(loss, GeneralLoss) and loss.link is not None
    kinds = _LINKS.values() if is_linked else [_LINKS.get(type(loss))]
    return next((node for node in last_nodes(loss.output) if kind(node) in kinds), None)


def loss_derivatives(loss: BatchLoss, residual: str) -> tuple[Port, Product, Tensor]:
    """The input of the loss, and the loss's Hessian and flat gradient in it.

    The loss includes its *link*: a last log-softmax before `NLLLoss`, or sigmoid before `BCELoss`.
    """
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
        hessian, gradient = carried(link, in_output, None, "zero"), link.vjp(gradient)
    elif isinstance(loss, GeneralLoss) and loss.link is not None and residual == "exact":
        # A log-softmax made of several operations stays among the stages, which add its residual.
        return loss_derivatives(loss.without_link(), residual)
    if isinstance(loss, NegativeLogLikelihood) and residual == "exact":
        # `hessian_times` includes the log-softmax's second derivative, which a stage may add too.
        total = Derivative(Port.of(loss.total), end, "the loss")
        hessian = carried(total, None, total.output.full(1), "exact")
    return end, hessian, gradient


def _as_sums(found: dict[str, Factors]) -> ranks.Sums:
    """The tensors that the ranks add up."""
    sums = {(name, "output"): factors.output for name, factors in found.items()}
    for name, factors in found.items():
        if (side := factors.input) is not None:
            sums |= {(name, "moment"): side.moment.matrix(), (name, "count"): side.count}
            sums |= {} if side.total is None else {(name, "total"): side.total}
    return sums


def _from_sums(sums: ranks.Sums, own: dict[str, Factors], group: Any) -> dict[str, Factors]:
    """The inverse of `_as_sums`. It includes the parameters that only other ranks have used."""
    places = {name: (f.run, f.arrangement, f.bias, f.widest) for name, f in own.items()}
    places = {name: p for theirs in ranks.gather(group, places) for name, p in theirs.items()}

    def inputs(name: str) -> InputFactor | None:
        if (name, "moment") not in sums:
            return None
        moment = SecondMoment(sums[name, "moment"])
        return InputFactor(moment, sums[name, "count"], sums.get((name, "total")))

    return {
        name: Factors(run, sums[name, "output"], inputs(name), arrangement, bias, widest)
        for name, (run, arrangement, bias, widest) in places.items()
    }
