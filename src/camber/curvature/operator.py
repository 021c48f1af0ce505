"""What the curvature operators share: the sum over the data, blocks and mini-batches."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import array_api_compat.torch as xp
import torch
from torch import Tensor

from camber.autograd.graph import coarsest_dtype
from camber.autograd.second_order import Tensors
from camber.autograd.tensors import add_each_, copy_each_, first_not_finite
from camber.base.errors import CamberError
from camber.base.float32 import torch_float32
from camber.linalg.derivatives import differentiable_product
from camber.linalg.layout import Layout
from camber.linalg.operator import Operator
from camber.objective.data import Data
from camber.objective.objective import Objective, variant
from camber.objective.sums import ObjectiveSum
from camber.runtime import ranks
from camber.runtime.derivative_checks import DerivativeChecks
from camber.runtime.graph_cache import GraphCache
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from camber.runtime.ranks import Counts, Sums
from camber.runtime.retry import retrying

Prepared = TypeVar("Prepared")
Product = Callable[[Tensors, Tensors], Sequence[Tensor | None]]
"""One micro-batch's share of a product: (the vector by name, the rows' parameters) -> rows."""


Term = Callable[[], Sequence[Tensor | None]]
"""Makes a backward pass, and gives a gradient for each parameter."""


def vector_layout(passes: Passes) -> Layout:
    return passes.plan.shards.layout if passes.plan.shards else passes.objective.layout


@contextmanager
def by_name(columns: Tensor, layout: Layout, plan: Plan) -> Iterator[list[Tensors]]:
    """Each column of a (P, k) matrix as tensors shaped like the parameters."""
    vectors = [x.clone() if x.is_inference() else x.contiguous() for x in columns.T]
    with ExitStack() as stack:
        if plan.shards is None:
            yield list(map(layout.unflatten, vectors))
        else:
            yield [stack.enter_context(plan.shards.lending(x, layout)) for x in vectors]


class RunningSum:
    """k sums of per-parameter tensors. The first term is copied, which saves a pass of zeros."""

    def __init__(self, count: int, layout: Layout, like: Tensor) -> None:
        self._rows = like.new_empty((count, layout.size))
        self._views = [list(layout.unflatten(row).values()) for row in self._rows]
        self._is_started = [False] * count

    def add(self, index: int, tensors: Sequence[Tensor | None]) -> None:
        targets, terms, is_started = [], [], self._is_started[index]
        for target, tensor in zip(self._views[index], tensors, strict=True):
            if tensor is not None:
                targets.append(target)
                terms.append(tensor.to(target.device))
            elif not is_started:
                target.zero_()
        if terms:
            add_each_(targets, terms) if is_started else copy_each_(targets, terms)
        self._is_started[index] = True

    def result(self) -> Tensor:
        """(k, P)."""
        return self._rows if all(self._is_started) else self._rows.zero_()


class Graphs(Generic[Prepared]):
    """What an operator and its blocks know of their objective.

    Args:
        prepare: Makes what a micro-batch's products need, which holds its graph.

    Attributes:
        eps: The precision of the coarsest type that the model has been seen to compute in.
        counts: Those of the last pass.
    """

    def __init__(
        self, passes: Passes, prepare: Callable[[MicroBatch, DerivativeChecks], Prepared]
    ) -> None:
        self.prepare, self.counts, self._is_random = prepare, Counts(), passes.plan.ordered
        self.eps = max(torch.finfo(leaf.dtype).eps for leaf in passes.plan.leaves)
        if passes.plan.precision != "highest" and passes.plan.like.dtype == torch.float32:
            self.eps = max(self.eps, torch.finfo(torch.float16).eps)  # TF32 has as many digits.
        self._start(passes)

    def _start(self, passes: Passes) -> None:
        self.passes, self.checks = passes, DerivativeChecks(passes.evaluator)
        self._cache = GraphCache[Prepared](passes)

    def run(
        self,
        work: Callable[[Iterator[Prepared]], Sums],
        zeros: Callable[[], Sums],
        vector: Tensor | None = None,
    ) -> Sums:
        """See `Passes.run`."""

        def prepare(micro_batch: MicroBatch) -> Prepared:
            self.eps = max(self.eps, torch.finfo(coarsest_dtype(micro_batch.graph)).eps)
            self._is_random |= micro_batch.is_random
            return self.prepare(micro_batch, self.checks)

        def attempt(plan: Plan) -> Sums:
            if plan is not self.passes.plan:
                self._cache.fingerprint.require_same_tensors()
                self._start(Passes(objective, plan, is_part=self.passes.is_part))
            sums, self.counts = self._cache.run(prepare, work, zeros, vector)
            return sums

        # Other micro-batches would draw other random numbers, and so change the matrix.
        objective, plan = self.passes.objective, self.passes.plan
        is_fixed = self.counts.samples and (self._is_random or objective.group is not None)
        return attempt(plan) if is_fixed else retrying(objective, plan, attempt)

    def sum(
        self,
        terms: Callable[[Iterator[Prepared]], Iterator[tuple[int, Term]]],
        count: int,
        layout: Layout,
        vector: Tensor | None = None,
    ) -> Tensor:
        """(k, P) sums over all ranks of some `terms`, each of which names the sum that it is in."""
        plan = self.passes.plan
        shards, zeros = plan.shards, partial(plan.like.new_zeros, count, layout.size)
        account = shards.exchange.open_account() if shards else 0

        def work(prepared: Iterator[Prepared]) -> Sums:
            total = None if shards else RunningSum(count, layout, plan.like)
            for index, term in terms(prepared):
                with torch_float32(plan.precision), ExitStack() as stack:
                    if shards:
                        stack.enter_context(shards.scattering(account, layout.shapes, index))
                    found = term()
                if total:
                    total.add(index, found)
                del term, found  # Its graph must be gone before the next is built.
            return {"rows": total.result()} if total else {}

        if not shards:
            return self.run(work, lambda: {"rows": zeros()}, vector)["rows"]
        self.run(work, dict)
        rows, sums = zeros(), shards.exchange.withdraw(account)
        while sums:
            (name, index), shard = sums.popitem()
            rows[index, layout.slices[name]] = shard.flatten()
        return rows


class ObjectiveOperator(Operator):
    """An operator whose products pass over an objective's data. They are differentiable in V."""

    def __init__(self, graphs: Graphs[Any], shape: tuple[int, int], **options: Any) -> None:
        like, objective = graphs.passes.plan.like, graphs.passes.objective
        super().__init__(shape, like.dtype, like.device, xp, **options)
        self._graphs, self._progress, self._memory = graphs, objective.progress, objective.memory

    @property
    def product_eps(self) -> float:
        return self._graphs.eps

    def _multiply(self, V: Tensor) -> Tensor:
        """The product with a (columns, k) tensor that has no graph."""
        raise NotImplementedError

    def _multiply_transposed(self, U: Tensor) -> Tensor:
        raise NotImplementedError

    def _matmat(self, V: Tensor) -> Tensor:
        return differentiable_product(self._checked_product, self._checked_transposed, V)

    def _rmatmat(self, U: Tensor) -> Tensor:
        return differentiable_product(self._checked_transposed, self._checked_product, U)

    def _checked_product(self, V: Tensor) -> Tensor:
        return self._finite(self._multiply(V), V)

    def _checked_transposed(self, U: Tensor) -> Tensor:
        return self._finite(self._multiply_transposed(U), U)

    def _finite(self, product: Tensor, argument: Tensor) -> Tensor:
        group = self._graphs.passes.objective.group if self._graphs.passes.plan.shards else None
        if any(ranks.gather(group, first_not_finite([("", product)]) is not None)):
            if not all(ranks.gather(group, bool(argument.isfinite().all()))):
                raise CamberError("The vector holds NaN or infinity.")
            raise CamberError(
                f"A product with the {type(self).__name__} is not finite, although the loss is. "
                "Some operation has no finite derivative here (a root, a norm or a distance at "
                "zero, a masked infinity), or overflows."
            )
        return product


class CurvatureOperator(ObjectiveOperator):
    """A symmetric matrix that is a sum over the micro-batches, or a block of one."""

    row_layout: Layout
    column_layout: Layout

    def __new__(cls, objective: Any = None, *args: Any, **options: Any) -> Any:
        """For a sum of objectives it is the weighted sum of the terms' operators."""
        if not isinstance(objective, ObjectiveSum):
            return super().__new__(cls)
        return sum(weight * cls(own, *args, **options) for weight, own in objective.terms)

    def __init__(
        self,
        objective: Objective,
        prepare: Callable[[MicroBatch, DerivativeChecks], Product],
        **options: Any,
    ) -> None:
        options |= {"order": 2, "reads_graph": False, "takes_shards": True}
        passes = Passes(objective, Plan.of(objective, type(self).__name__, **options))
        graphs, layout = Graphs(passes, prepare), vector_layout(passes)
        super().__init__(graphs, (layout.size, layout.size), symmetric=True, rows=layout)
        self._fixed_scale: float | None = None

    def _scale(self, counts: Counts) -> float:
        """What the sum over all micro-batches is multiplied by."""
        return counts.scale

    def _add_penalty(self, product: Tensor, V: Tensor) -> None:
        """Adds the penalty's share to the (P, k) product, if it has one."""

    def _row_parameters(self) -> Tensors:
        return {name: self._graphs.passes.plan.parameters[name] for name in self.row_layout.shapes}

    def _multiply(self, V: Tensor) -> Tensor:
        wanted = self._row_parameters()

        def terms(products: Iterator[Product]) -> Iterator[tuple[int, Term]]:
            for product in products:
                for index, vector in enumerate(vectors):
                    yield index, partial(product, vector, wanted)
                del product

        with by_name(V, self.column_layout, self._graphs.passes.plan) as vectors:
            rows = self._graphs.sum(terms, V.shape[1], self.row_layout, V)
        result = rows.mul_(self._fixed_scale or self._scale(self._graphs.counts)).T
        self._add_penalty(result, V)
        return result

    def _multiply_transposed(self, U: Tensor) -> Tensor:
        return self._block(self.column_layout, self.row_layout)._multiply(U)

    def _block(self, rows: Layout, columns: Layout) -> "CurvatureOperator":
        """Shares the kept graphs, and differentiates no further than the block needs."""
        block = copy.copy(self)
        block.row_layout, block.column_layout = rows, columns
        block.shape, block.symmetric = (rows.size, columns.size), rows == columns
        return block

    def _minibatches(self) -> Iterator[Operator]:
        graphs = self._graphs
        objective = self._graphs.passes.objective
        plan = self._graphs.passes.plan
        if objective.group is not None:
            raise CamberError("The mini-batch mode runs in one process. Use minibatch=False.")
        if not graphs.counts.samples:
            self @ plan.like.new_zeros(self.shape[1])  # This counts the data.
        if (batches := objective.data.kept) is None:
            raise CamberError("The mini-batch mode needs the batches in memory. Raise `memory`.")
        for batch in batches:
            alone = variant(objective, data=Data(batch, single_batch=True, has_forward=True))
            part = copy.copy(self)
            part._graphs = Graphs(Passes(alone, plan, is_part=True), graphs.prepare)
            part._fixed_scale = len(batches) * self._scale(graphs.counts)
            yield part
