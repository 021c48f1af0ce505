"""Experiments on a model: do its samples affect each other, may a batch be cut, how large is it?

Findings describe structure, not values. They are kept for as long as the model lives, under a key
of its settings, the code that runs it and the batch's form, and are confirmed against each graph.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from camber.base.errors import CamberError
from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.bounds import recoverable
from camber.objective.channels_last import with_channels_last
from camber.objective.evaluation import Evaluator, Piece
from camber.objective.isolation import replaced_values
from camber.objective.nodes import Graph, kind, output_bytes, signature
from camber.objective.parameters import frozen
from camber.objective.precision import agree, noise_like, rounding
from camber.objective.weighting import Weighting, evaluation_mode, totals_agree

_MOST_REMEMBERED = 256
_SETTINGS = (bool, int, float, str, type(None))
_UNEXPLAINED = (
    "the output for one sample changes with the others, or its rows are not in sample order"
)
_AXES = ("dim", "dim0", "dim1", "dims", "training")


@dataclass(frozen=True)
class Survey:
    """What one small run shows.

    Attributes:
        sample_bytes: How much the graph grows with each sample.
        working_bytes: That, or the growth of one value that is not saved, if it is more: the
            logits of all positions may be computed, and only those of the last be kept.
        weighed: Whether the loss is a known one.
    """

    sample_bytes: int = 0
    working_bytes: int = 0
    weighed: bool = False
    random: bool = False
    convolutional: bool = False
    scalar: bool = False
    failure: str | None = None


@dataclass
class _Record:
    latest: dict[Any, Any] = field(default_factory=dict)
    by_graph: dict[int, dict[Any, Any]] = field(default_factory=dict)


_records: WeakKeyDictionary[nn.Module, dict[Any, _Record]] = WeakKeyDictionary()


def remember(table: dict[Any, Any], key: Any, find: Callable[[], Any]) -> Any:
    """`table[key]`, found if it is missing. The oldest entries make room."""
    if key not in table:
        value = find()
        if len(table) >= _MOST_REMEMBERED:
            del table[next(iter(table))]
        table[key] = value
    return table[key]


def _describe_code(function: Any) -> Any:
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    captured = [*cells, *(getattr(function, "__defaults__", None) or ())]
    if hasattr(function, "func") and hasattr(function, "keywords"):  # functools.partial
        function, captured = function.func, [*function.args, *function.keywords.values()]
    settings = (value if type(value) in _SETTINGS else type(value) for value in captured)
    return getattr(function, "__code__", type(function)), *settings


def describe(evaluator: Evaluator) -> int:
    """A hash of all that decides how the model treats a batch, as far as it can be seen."""
    modules = [
        (type(module), *[value for value in vars(module).values() if type(value) in _SETTINGS])
        for module in evaluator.modules
    ]
    code = map(_describe_code, (evaluator.objective.forward, evaluator.objective.loss))
    return hash((*modules, *code, evaluator.autocast, evaluator.dtype, evaluator.device))


class Experiments:
    """The experiments for one batch, each run at most once for its structure."""

    def __init__(self, evaluator: Evaluator, description: int, batch: Batch, samples: int) -> None:
        self.evaluator, self.batch, self.samples = evaluator, batch, samples
        form = tuple(
            (tensor.dtype, *(size if size in (1, samples) else 0 for size in tensor.shape))
            for tensor in batches.tensors(batch)
        )
        table = _records.setdefault(evaluator.objective.model, {})
        self._record = remember(table, (description, samples, form), _Record)
        self.findings = self._record.latest
        self._fresh, self._telling = not self.findings, True

    def confirm(self, piece: Piece) -> bool:
        """Whether the findings belong to this graph. If not, the right ones take their place."""
        fresh, self._fresh = self._fresh, True
        used, graph = self.findings, signature(piece.graph, _AXES)
        self.findings = remember(self._record.by_graph, graph, lambda: used if fresh else {})
        self._record.latest = self.findings
        return self.findings is used

    def survey(self, largest: int) -> Survey:
        """Runs no more than `largest` samples at once."""
        key = ("survey", batches.shapes(self.batch))
        return remember(self.findings, key, lambda: self._survey(min(3, largest, self.samples)))

    def coupling(self, window: int) -> str | None:
        """Why samples affect each other, if they do. Runs `window` samples at once."""
        return self._find(("coupling", window), lambda: self._coupling(window))

    def obstacle(self, window: int, size: int, weighting: Weighting, survey: Survey) -> str | None:
        """Why pieces of `size` samples give other values than the batch, if they do."""
        if survey.scalar:
            return self._find(("scalar", window), lambda: self._scalar_obstacle(window, weighting))
        coupling = self.coupling(window)
        return coupling or self._find(
            ("cut", window, size), lambda: self._obstacle(window, size, survey)
        )

    def _find(self, key: Any, experiment: Callable[[], str | None]) -> str | None:
        """A batch of equal samples, such as a dummy, shows nothing about other batches."""
        found = remember(self.findings, key, experiment)
        if not self._telling:
            del self.findings[key]
        return found

    def suits_channels_last(self, window: int) -> bool:
        return remember(self.findings, "channels_last", lambda: self._suits_channels_last(window))

    def _some(self, count: int) -> Batch:
        """Samples from all over the batch, as neighbours may be copies of each other."""
        if count == self.samples:
            return self.batch
        spread = [n * (self.samples - 1) // max(count - 1, 1) for n in range(count)]
        return batches.take(self.batch, self.samples, spread)

    def _survey(self, count: int) -> Survey:
        try:
            with recoverable(self.evaluator.devices):
                size, piece = self._graph_bytes(count)
                smaller, other = self._graph_bytes(count - 1) if count > 2 else (size, piece)
        except CamberError:
            raise
        except Exception as error:  # it needs its whole batch, which will show any true fault
            return Survey(failure=_raises(error))
        per_sample = max(size - smaller, 0) or size // count  # the slope leaves out what is shared
        per_sample += piece.loss.output.nbytes // count
        return Survey(
            per_sample,
            max(per_sample, _steepest_growth(piece.graph, other.graph)),
            piece.weighed,
            piece.random,
            any(kind(node) == "Convolution" for node in piece.graph),
            piece.loss.output.ndim == 0,
        )

    def _graph_bytes(self, count: int) -> tuple[int, Piece]:
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        # Always the larger graph, so that every job on an objective cuts it alike.
        evaluator = Evaluator(self.evaluator.objective, twice=True)
        evaluator.autocast = self.evaluator.autocast
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            piece = evaluator.piece(self._some(count), 0)
        for parameter in evaluator.objective.model.parameters():
            sizes.pop(parameter.untyped_storage().data_ptr(), None)
        return sum(sizes.values()), piece

    @contextmanager
    def _generic_weights(self) -> Iterator[None]:
        """No graph, and no weight of all zeros, which would hide what comes before it."""
        generator, leaves = torch.Generator().manual_seed(0), self.evaluator.leaves
        zeros = [leaf for leaf in leaves if not bool(leaf.any())]
        with replaced_values((x, 0.1 * noise_like(x, generator)) for x in zeros), frozen(leaves):
            yield

    def _run(self, batch: Batch, *, channels_last: bool = False) -> list[Tensor]:
        extra = with_channels_last({}) if channels_last else None
        with recoverable(() if batch is self.batch else self.evaluator.devices):
            return batches.tensors(batches.detached(self.evaluator.forward(batch, 0, extra).pair))

    def _matches(self, whole: list[Tensor], part: list[Tensor], slack: float = 1) -> bool:
        dtypes = [self.evaluator.autocast, *(leaf.dtype for leaf in self.evaluator.leaves)]
        dtypes += [tensor.dtype for tensor in whole if tensor.is_floating_point()]
        tolerance = min(slack * max(rounding(dtype) for dtype in dtypes if dtype), 0.05)
        return len(whole) == len(part) and all(
            agree(first, second, tolerance) for first, second in zip(whole, part, strict=True)
        )

    def _coupling(self, window: int) -> str | None:
        """Replaces half of the samples. Shapes stay, and with them any dropout masks."""
        if window < 2:
            return None
        batch, middle, model = self._some(window), window // 2, self.evaluator.objective.model
        orders = [  # each keeps the order, as packed sequences need
            [min(n, middle - 1) for n in range(window)],
            [max(n, middle) for n in range(window)],
            [n - n % 2 for n in range(window)],
        ]
        with self._generic_weights():
            try:
                before = self._run(batch)
            except Exception:
                if window == self.samples:
                    raise
                return self._coupling(self.samples)  # the model needs its whole batch
            self._telling = False
            for order in orders:
                try:
                    after = self._run(batches.take(batch, window, order))
                except Exception:  # it is then not cut, and gₙ is exact whatever the coupling
                    self._telling = True
                    return _batch_statistics(model)
                self._telling |= not self._matches(before[:1], after[:1])
                kept = [n for n, source in enumerate(order) if n == source]
                if not self._matches(
                    *_common_part(*(batches.take(x, window, kept) for x in (before, after)))
                ):
                    self._telling = True
                    if not batches.is_regular(batches.lengths(batch)):  # replacing garbled it
                        return _batch_statistics(model)
                    return _batch_statistics(model) or _UNEXPLAINED
        return None

    def _obstacle(self, window: int, size: int, survey: Survey) -> str | None:
        batch, size = self._some(window), min(size, max(window // 2, 1))
        with self._generic_weights(), ExitStack() as stack:
            if survey.random:  # masks follow the shape, so they would differ
                stack.enter_context(evaluation_mode(self.evaluator.objective.model))
            pair, random, _ = self.evaluator.forward(batch)
            whole = batches.tensors(batches.detached(pair))
            for cut in (slice(0, size), slice(window - size, window)):
                expected = batches.take(whole, window, cut)
                try:
                    part = self._run(batches.take(batch, window, cut))
                except Exception as error:
                    return _raises(error)
                same_shapes = batches.shapes(expected) == batches.shapes(part)
                if not (same_shapes if random else self._matches(expected, part, self._slack())):
                    return "a part of a batch gives other outputs than it does in the whole"
        return None

    def _slack(self) -> float:
        """An accelerator picks kernels by shape, some of them in reduced precision."""
        return 1 if self.evaluator.device.type == "cpu" else 64

    def _scalar_obstacle(self, window: int, weighting: Weighting) -> str | None:
        batch = self._some(window)

        def total(cut: slice) -> Tensor:
            piece = self.evaluator.piece(batches.take(batch, window, cut), 0)
            if not piece.weighed:
                weighting.weigh(piece)
            return piece.loss.total

        for middle in {1, window // 2}:
            try:
                with recoverable(self.evaluator.devices):
                    whole, *parts = map(total, (slice(None), slice(middle), slice(middle, None)))
            except Exception as error:
                return _raises(error)
            if not totals_agree(whole, parts, self.evaluator.leaves):
                return "the loss of a batch is not the sum of its parts"
        return None

    def _suits_channels_last(self, window: int) -> bool:
        batch = self._some(window)
        with self._generic_weights():
            plain = self._run(batch)
            try:
                return self._matches(plain, self._run(batch, channels_last=True))
            except RuntimeError:
                return False  # the model relies on the usual strides, and keeps them


def _steepest_growth(graph: Graph, smaller: Graph) -> int:
    """The most bytes by which a node's output differs in two graphs of one structure."""
    if list(map(type, graph)) != list(map(type, smaller)):
        return 0
    pairs = zip(graph, smaller, strict=True)
    return max((output_bytes(node) - output_bytes(other) for node, other in pairs), default=0)


def _raises(error: Exception) -> str:
    return f"the model raises {type(error).__name__} on a part of a batch"


def _common_part(first: list[Tensor], second: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Outputs that are padded to the batch's longest sequence, cut to one length."""
    if [tensor.ndim for tensor in first] != [tensor.ndim for tensor in second]:
        return first, second
    pairs = zip(first, second, strict=True)
    crops = [
        (slice(None), *map(slice, map(min, a.shape[1:], b.shape[1:])))[: a.ndim] for a, b in pairs
    ]
    one, other = (
        [t[crop] for t, crop in zip(side, crops, strict=True)] for side in (first, second)
    )
    return one, other


def _batch_statistics(model: nn.Module) -> str | None:
    """The likely cause of a coupling. Module types decide only where no experiment can."""
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (
            module.training or module.running_mean is None
        ):
            return (
                f"{type(module).__name__} {name!r} normalises with the statistics of the batch "
                "(BatchNorm in training mode; model.eval() ends that)"
            )
    return None
