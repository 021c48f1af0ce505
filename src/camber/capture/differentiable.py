"""Passes whose graphs outlive them, for results with `create_graph=True`.

The value of such a result comes from the usual pass, with all its checks. A second pass computes it
again with differentiable operations on whole graphs, and lends it its graph.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from camber.autograd.graph import coarsest_dtype, walk
from camber.autograd.replacements.overrides import ANY_ORDER
from camber.autograd.tensors import agree, noise_like
from camber.autograd.trusted import require_third_derivative
from camber.autograd.vjp import gradients
from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.objective import batches
from camber.objective.data import Data
from camber.objective.losses.base import BatchLoss
from camber.objective.losses.fisher import FisherLoss
from camber.objective.losses.general import GeneralLoss
from camber.objective.losses.weighted_sum import WeightedSum
from camber.objective.objective import Objective, variant
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts, Sums


class WholeGraphs:
    """The graphs of all micro-batches, which depend on every tensor that requires grad.

    Attributes:
        parameters: The chosen ones.
        eps: The precision of the coarsest type in the graphs.
    """

    def __init__(self, objective: Objective, plan: Plan) -> None:
        if objective.group is not None:
            raise CamberError(
                "create_graph=True works in one process. Leave `group` out, for a result on this "
                "rank's data, and average its gradient as you do the loss's."
            )
        if isinstance(objective.loss, FisherLoss):
            raise CamberError(
                "FisherLoss holds one of its two distributions fixed, so autograd's derivative "
                "would not be that of the Fisher information. It takes no create_graph=True."
            )
        self.parameters, self.eps = plan.parameters, torch.finfo(plan.like.dtype).eps
        trainable = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}
        plan = replace(plan, parameters=trainable | plan.parameters, order=ANY_ORDER)
        self.passes = Passes(_attached(objective), replace(plan, reads_graph=True))
        self.checks, self._held = DerivativeChecks(self.passes.evaluator), 0

    def run(self, visit: Callable[[MicroBatch], None]) -> Counts:
        """One pass over the data."""

        def work(data: Iterable[MicroBatch]) -> Sums:
            for micro_batch in data:
                self.eps = max(self.eps, torch.finfo(coarsest_dtype(micro_batch.graph)).eps)
                self.checks.hessian(micro_batch)
                self.hold(micro_batch, 1)
                visit(micro_batch)
            return {}

        counts = self.passes.run(work)[1]
        counts.require_linear("A result with create_graph=True")
        return counts

    def hold(self, micro_batch: MicroBatch, passes: int) -> None:
        """Counts some passes through a micro-batch, as each leaves a graph of about its size."""
        self._held += passes * micro_batch.graph_bytes
        require_fit(
            "The graph of a result with create_graph=True",
            self._held,
            "Use fewer samples or products, or raise `memory`.",
            budget=self.passes.plan.memory,
        )

    def require_equal(self, value: Tensor, formula: Tensor) -> None:
        """Refuses a loss whose derivatives camber takes in another way than autograd does."""
        if not agree(value, formula, self.eps**0.5):
            raise CamberError(
                "This result has no differentiable form, as autograd takes other derivatives of "
                "the loss than camber does. Pass logits to the loss, in place of the output of a "
                "last log-softmax or sigmoid, and remove gradient hooks from the output."
            )

    def output_gradient(self, loss: BatchLoss) -> Tensor:
        """∂total/∂output, as a differentiable function of the output."""
        loss.require_no_bypass()
        cotangent = _by_autograd(loss)
        self.require_equal(loss.gradient(), cotangent)
        return cotangent

    def loss_hessian(self, loss: BatchLoss) -> Callable[[Tensor], Tensor]:
        """The product with the loss Hessian, as a differentiable function of the output too."""
        loss.require_no_bypass()
        if isinstance(loss, WeightedSum):
            products = [self.loss_hessian(term.loss) for term in loss.parts]
            return lambda tangent: loss._join(
                [
                    t.factor * own(x)
                    for own, (t, x) in zip(products, loss.split(tangent), strict=True)
                ]
            )
        gradient, probe = self.output_gradient(loss), noise_like(loss.output)
        require_third_derivative(walk(gradient))

        def product(tangent: Tensor) -> Tensor:
            return gradients([gradient], [loss.output], [tangent.to(gradient)], create_graph=True)[
                0
            ]

        if loss.output.requires_grad:
            self.require_equal(loss.hessian_times(probe), product(probe))
        return product


def _by_autograd(loss: BatchLoss) -> Tensor:
    """The closed forms of a loss are constants, or right up to the second derivative."""
    if isinstance(loss, WeightedSum):
        return loss._join([term.factor * _by_autograd(term.loss) for term in loss.parts])
    if not loss.output.requires_grad:
        return loss.gradient()
    total = loss.total
    if isinstance(loss, GeneralLoss) and loss.weight:  # Its output may be a joined copy.
        value = loss.evaluate(*loss.arguments_at(loss.output))[0]
        total = value * (loss.weight if loss.reduction == "mean" else 1)
    return gradients([total], [loss.output], create_graph=True)[0]


def _attached(objective: Objective) -> Objective:
    """The model gets copies of the data. Those of a leaf would be new leaves, but not a view's."""
    kept = objective.data.kept
    if kept is None or not any(tensor.requires_grad for tensor in batches.tensors(kept)):
        return objective
    with torch.enable_grad():
        views = [batches.map_tensors(lambda x: x.view_as(x), batch) for batch in kept]
    return variant(objective, data=Data(views, single_batch=False, has_forward=True))
