"""Checks the derivatives of a graph that has nodes which camber does not trust."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camber.autograd.custom_functions import check_custom_functions
from camber.autograd.graph import Graph, coarsest_dtype, is_custom, kind, walk
from camber.autograd.second_order import GradientGraph, SecondDerivative, check_symmetry
from camber.autograd.trusted import untrusted
from camber.runtime.evaluation import Evaluator
from camber.runtime.forward_pass import Samples
from camber.runtime.micro_batch import MicroBatch


class DerivativeChecks:
    """The checks of one job. Each runs on the first graph that has a new set of doubtful nodes."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self.plan = evaluator, evaluator.plan
        self.linearity = evaluator.runner.linearity
        self._passed: set[tuple[str, frozenset[object]]] = set()

    def jacobian(self, graph: Graph) -> None:
        """Refuses a custom backward that autograd cannot differentiate in its cotangent."""
        self._once(
            "jacobian", _custom_types(graph), partial(check_custom_functions, graph, None, ())
        )

    def custom_functions(self, micro_batch: MicroBatch) -> Graph:
        """Refuses a custom backward without a right derivative. Returns the graph of the loss."""
        loss = micro_batch.loss

        def rerun() -> Tensor:
            samples = Samples(micro_batch.batch, micro_batch.samples)
            forward = self._evaluator.forward(samples, micro_batch.seed)
            return self._evaluator.micro_batch(forward).loss.end

        graph = micro_batch.graph if loss.end is loss.output else walk(loss.end)
        check = partial(check_custom_functions, graph, rerun, self.plan.leaves)
        self._once("custom functions", _custom_types(graph), check)
        return graph

    def hessian(self, micro_batch: MicroBatch, gradient: SecondDerivative | None = None) -> None:
        """Refuses a wrong second derivative. It uses the graph of the `gradient`, if given."""
        loss = micro_batch.loss
        parameters = self.plan.parameters
        graph = self.custom_functions(micro_batch)
        # The custom functions that are camber's own have tests.
        suspects = untrusted(
            node for node in graph if is_custom(node) or "custom" not in kind(node)
        )
        suspects |= {"hooks"} if micro_batch.may_have_hooks else set()

        def symmetry() -> None:
            found = gradient or GradientGraph(*loss.start(differentiable=True), parameters)
            check_symmetry(found, parameters, suspects, torch.finfo(coarsest_dtype(graph)).eps)

        self._once("symmetry", suspects, symmetry)

    def penalty(self) -> Tensor | None:
        """The penalty, for a job that differentiates it twice."""
        if (penalty := self._evaluator.penalty()) is not None:
            rerun: Any = self._evaluator.penalty
            check_custom_functions(walk(penalty), rerun, self.plan.leaves)
        return penalty

    def _once(self, name: str, suspects: Collection[object], check: Callable[[], None]) -> None:
        if suspects and (name, frozenset(suspects)) not in self._passed:
            with self.linearity.paused():
                check()
            self._passed.add((name, frozenset(suspects)))


def _custom_types(graph: Graph) -> set[object]:
    return {(type(node), kind(node)) for node in graph if is_custom(node)}
