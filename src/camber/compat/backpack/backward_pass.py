"""One call of `backward()`: its parameters, its recorded calls, and what the engine gets."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from camber.autograd.graph import (
    BATCH_NORMS,
    Node,
    downstream,
    find_consumers,
    kind,
    output_shape,
    saved,
    walk,
)
from camber.autograd.tensors import summing_dtype
from camber.base.autocast import without_autocast
from camber.base.errors import CamberError, warn
from camber.base.memory import free_bytes
from camber.compat.backpack.cuts import Cut, Edge, edge_of, find_cut
from camber.compat.backpack.losses import ExtendedLosses, IncomingGradient, term_of
from camber.compat.backpack.recording import COMPUTED, EXTENDED, RECORD, Record, Visit, state_of
from camber.compat.backpack.rows import row_labels
from camber.compat.backpack.samples import count_samples, sample_axis, trace_owners
from camber.curvature.guards import differentiating_twice, guard
from camber.linalg.layout import Layout
from camber.objective.losses.base import BatchLoss, folded_owner
from camber.per_sample.workspace import Workspace
from camber.quantities.engine import feed
from camber.quantities.job import Job
from camber.quantities.reducer import Reducer
from camber.quantities.sources import LossGradient
from camber.runtime.isolation.state import exposed
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts

_NOT_RECORDED = (
    "The extensions need a record of the forward pass, and there is none. Either it ran under "
    "disable(), or an earlier backward pass freed it: give that one retain_graph=True."
)
_NO_OUTPUT = (
    "The loss cannot be split by sample, as parameters reach it other than through the outputs of "
    "extended modules with {samples} samples along axis 0. Use every parameter inside the forward "
    "of an extended module, outside disable(), and give all calls the same number of samples."
)
_NO_LOSS = (
    "Second-order extensions need the curvature of the loss, and the model reaches it other than "
    "through an extended loss module. Use loss_function = extend(nn.CrossEntropyLoss()), or any "
    "extended module that returns a scalar, for each term that depends on the data."
)


class BackwardPass:
    """The graph behind a scalar `root`, and the calls of extended modules in it.

    Args:
        create_graph: Whether the results are to be differentiable.
        variable_cotangents: The arguments `gradient` of `backward()` that require grad.

    Attributes:
        parameters: Those of extended modules that the root depends on, by name.
        visits: The recorded calls that it depends on, inner ones first.
        models: The outermost of those calls that have parameters, the earliest first.
    """

    def __init__(
        self, root: Tensor, create_graph: bool, variable_cotangents: Sequence[Tensor]
    ) -> None:
        self.root, self.graph = root, walk(root)
        self.create_graph, self.variable_cotangents = create_graph, variable_cotangents
        guard(self.graph)
        carried = [node.metadata.get(RECORD) for node in self.graph if kind(node) == "Clone"]
        held = [state_of(module).record for module in EXTENDED]
        records = [r for r in carried if r] + [r for r in held if self._reached(r)]
        self._records = sorted({id(r): r for r in records}.values(), key=lambda r: r[-1].time)
        self.visits = [visit for record in self._records for visit in self._reached(record)]
        outermost = [record[-1] for record in self._records]
        self.models = [v for v in outermost if next(v.module.parameters(), None) is not None]
        self._name_parameters()
        if not self.models and any(COMPUTED in node.metadata for node in self.graph):
            raise CamberError(_NOT_RECORDED)
        self._reducers: list[Reducer] = []
        self._seed = 0

    def _reached(self, record: Record) -> list[Visit]:
        return [
            visit
            for visit in record
            if (visit.output is not None and visit.output.edge.node in self.graph)
            or any(result.grad_fn in self.graph for result in visit.results)
        ]

    def _name_parameters(self) -> None:
        nodes = {id(n.variable): n for n in self.graph if kind(n) == "AccumulateGrad"}
        self.parameters: dict[str, Tensor] = {}
        self.owners: dict[str, nn.Module] = {}
        self.leaves, modules = [], list(dict.fromkeys(visit.module for visit in self.models))
        named = [
            (module, f"{index}.{name}" if len(modules) > 1 else name, parameter)
            for index, module in enumerate(modules)
            for name, parameter in module.named_parameters()
        ]
        # A parent whose children were called on their own may have parameters too.
        others = EXTENDED if nodes.keys() - {id(parameter) for _, _, parameter in named} else ()
        named += [
            (module, f"{name} of {type(module).__name__} {index}", parameter)
            for index, module in enumerate(others)
            for name, parameter in module.named_parameters(recurse=False)
            if id(parameter) in nodes
        ]
        for module, name, parameter in named:
            if id(parameter) in nodes:
                self.leaves.append(nodes.pop(id(parameter)))
                self.parameters[name], self.owners[name] = parameter, module

    def erase(self, savefield: str) -> None:
        """Removes earlier results, also from the parameters that this pass does not reach."""
        for module in {visit.module for visit in self.models} | set(self.owners.values()):
            state_of(module).products.pop(savefield, None)
            for parameter in module.parameters():
                vars(parameter).pop(savefield, None)
        for node in self.graph:  # A parameter's module may no longer be extended.
            if kind(node) == "AccumulateGrad":
                vars(node.variable).pop(savefield, None)

    def release(self) -> None:
        for record in self._records:
            record.clear()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Within this, the extensions' passes reach no `.grad` and no parameter's hooks."""
        alive = (seen() for visit in self.visits for seen in visit.seen)
        with ExitStack() as stack:
            stack.enter_context(without_autocast(self.job.like.device.type))
            stack.enter_context(exposed(self.parameters))
            for tensor in {t for t in alive if t is not None and t.retains_grad}:
                stack.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            yield

    @cached_property
    def samples(self) -> int:
        return count_samples(self.models[-1])

    @cached_property
    def job(self) -> Job:
        leaves = list(self.parameters.values())
        like = leaves[0].new_empty(0, dtype=summing_dtype(leaf.dtype for leaf in leaves)).detach()
        layout = Layout({name: leaf.shape for name, leaf in self.parameters.items()})
        return Job(
            self.parameters,
            layout,
            Workspace(like, free_bytes(like.device)),
            self.samples,
        )

    @property
    def counts(self) -> Counts:
        """The mean's 1/N is already in the cotangents, so the engine sees a summed loss."""
        return Counts(self.samples, 1, 1, "sum")

    @cached_property
    def graph_bytes(self) -> int:
        """About what the graph holds."""
        return sum(visit.value.nbytes for visit in self.visits if visit.value is not None)

    @cached_property
    def after_parameters(self) -> set[Node]:
        """The nodes that depend on the parameters, which the extensions' passes go through."""
        return downstream(find_consumers(self.graph), self.leaves)

    @cached_property
    def mixes_samples(self) -> bool:
        """Whether a BatchNorm in training mode lies between the parameters and the loss.

        InstanceNorm runs such a node too, but on a single row.
        """
        nodes = self.after_parameters
        norms = (node for node in nodes if kind(node) in BATCH_NORMS and saved(node, "training"))
        return self.samples > 1 and any(
            self.graph[node][0][0] in nodes and output_shape(node)[0] > 1 for node in norms
        )

    def require_separate_samples(self, what: str) -> None:
        if self.mixes_samples:
            raise CamberError(
                f"{what} needs samples that do not affect each other, and there is a BatchNorm in "
                "training mode. Call model.eval() first. Or split the gradient by row, with "
                'camber.collect and Objective(..., coupled="approximate").'
            )

    def differentiating_twice(
        self, *, only_in_cotangent: bool = False
    ) -> AbstractContextManager[None]:
        """See `guards.differentiating_twice`."""
        leaves = list(self.parameters.values())
        return differentiating_twice([self.root], leaves, only_in_cotangent=only_in_cotangent)

    @cached_property
    def _outputs(self) -> dict[Edge, tuple[Tensor, int]]:
        """The results of modules that have the samples along some axis, with that axis."""
        return {
            edge_of(result): (result, axis)
            for visit in self.visits
            for index, result in enumerate(visit.results)
            if not visit.arguments and (axis := sample_axis(visit, index, self.samples)) is not None
        }

    def _model_cut(self, root: Tensor) -> Cut:
        graph = self.graph if root is self.root else walk(root)
        fault = _NO_OUTPUT.format(samples=self.samples)
        return find_cut(root, graph, self._outputs, self.leaves, fault)

    def incoming_gradient(self, *, create_graph: bool = False) -> IncomingGradient:
        """The root, less its penalty, as first-order extensions see it."""
        cut, outputs, cotangents = self._model_cut(self.root), [], []
        found = cut.cotangents(cut.edges, create_graph=create_graph)
        for edge, cotangent in zip(cut.edges, found, strict=True):
            output, axis = self._outputs[edge]
            cotangent = torch.zeros_like(output) if cotangent is None else cotangent
            outputs.append(output.transpose(0, axis) if axis else output)
            cotangents.append(cotangent.transpose(0, axis))
        owners: list = [folded_owner(output, self.samples) for output in outputs]
        return IncomingGradient(outputs, cotangents, owners, self.samples)

    @cached_property
    def _loss_calls(self) -> dict[Edge, Visit]:
        return {edge_of(visit.results[0]): visit for visit in self.visits if visit.arguments}

    @cached_property
    def loss_cut(self) -> Cut:
        return find_cut(self.root, self.graph, self._loss_calls, self.leaves, _NO_LOSS)

    @cached_property
    def loss(self) -> ExtendedLosses:
        """The root, less its penalty, as second-order extensions see it."""
        cut, terms = self.loss_cut, []
        factors = cut.cotangents(cut.edges, create_graph=True)
        for edge, factor in zip(cut.edges, factors, strict=True):
            assert factor is not None
            if any(node in self.leaves for node in walk(factor)):
                raise CamberError(
                    "What follows the extended loss is not linear in it, so its curvature couples "
                    "all samples. Call backward() on the loss, a multiple, or a sum of losses."
                )
            leaves = list(self.parameters.values())
            term = term_of(self._loss_calls[edge], factor, self.samples, leaves)
            term.loss.owner = self._row_owners(term.loss.output)
            term.loss.owners()
            terms.append(term)
        return ExtendedLosses(terms)

    def _row_owners(self, output: Tensor) -> Tensor | None:
        if self.samples == 1 or len(output) == self.samples:
            return folded_owner(output, self.samples)
        sources = [self._outputs[edge] for edge in self._model_cut(output.sum()).edges]
        return trace_owners(output, sources, self.samples)

    def request(self, reducer: Reducer) -> None:
        """Has the next `feed` run this reducer. Those with one source share its passes."""
        self._reducers.append(reducer)

    def feed(self) -> None:
        first = [r for r in self._reducers if r.source == LossGradient()]
        second = [r for r in self._reducers if r.source != LossGradient()]
        if first:
            micro_batch = self.micro_batch(self.incoming_gradient())
            if self.mixes_samples:  # This is how BackPACK defines the results.
                warn(
                    "BatchNorm in training mode makes the samples affect each other. The gradient "
                    "is split by row: the parts sum to .grad, but are not the gradients of the "
                    "samples' losses. model.eval() gives those."
                )
                micro_batch = replace(micro_batch, coupling="BatchNorm in training mode")
            feed(micro_batch, self.job, first)
        if second:
            if any(getattr(reducer.source, "samples", None) for reducer in second):
                self._seed = int(torch.randint(2**31, (), device="cpu"))
            micro_batch = self.micro_batch(self.loss)
            is_twice = any(reducer.order > 1 for reducer in second)
            with self.differentiating_twice() if is_twice else ExitStack():
                feed(micro_batch, self.job, second)

    def micro_batch(self, loss: BatchLoss) -> MicroBatch:
        """The whole batch, as the engine takes it."""
        graph = walk(loss.output)
        labels = row_labels(loss, graph, self.leaves)
        return MicroBatch(loss, graph, self.graph_bytes, self._seed, labels=labels)
