"""Passes over the data: cut batches to fit, run compiled kernels on them, and weigh the results.

A kernel is a function `(model, params, batch, *arrays, **options)` that knows only its batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import CamberError, warn
from camber.base.float32 import in_full_float32
from camber.base.memory import free_bytes, require_fit
from camber.base.progress import progress_bar
from camber.jax.coupling import find_coupling, probe
from camber.jax.data import Data
from camber.jax.footprint import footprint
from camber.jax.model import Batch, Model
from camber.jax.trees import Leaves, PyTree, signature, widen
from camber.linalg.layout import Layout

Kernel = Callable[..., PyTree]
Options = tuple[tuple[str, Any], ...]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(kernel: Kernel, options: Options, model: Model, *arrays: Any) -> tuple[PyTree, Any]:
    """The kernel's result, and whether it is finite."""
    result = kernel(model, *arrays, **dict(options))
    return result, jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(result)]).all()


@jax.jit
def add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


@jax.jit
def divide(tree: PyTree, divisor: float) -> PyTree:
    return jax.tree.map(lambda leaf: leaf / divisor, tree)


def _is_curved(model: Model, params: Leaves, batch: Batch) -> jax.Array:
    output, _, curve = model.split(params, batch)
    tangent = jax.tree.map(
        lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape).astype(x.dtype), output
    )
    return jnp.array([x.any() for x in jax.tree.leaves(curve(tangent))]).any()


@dataclass(eq=False)
class Passes:
    """The state behind an `Objective`. The data is first read when it is needed."""

    model: Model
    named_params: dict[str, jax.Array]
    read_data: Callable[[int], Data]
    penalty: Model | None
    reduction: str
    micro_batch: int | None
    memory: int | None
    seed: int
    progress: bool | None
    _losses: jax.Array | None = None
    _sizes: dict[Any, tuple[int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.params = list(self.named_params.values())
        self.layout = Layout({name: leaf.shape for name, leaf in self.named_params.items()})
        self.dtype = widen(jnp.zeros((), jnp.result_type(*self.params))).dtype
        self.device = min(self.params[0].devices(), key=lambda device: device.id)
        self.budget = self.memory or free_bytes(self.device) // 4

    @cached_property
    def data(self) -> Data:
        return self.read_data(self.budget)

    def check(self) -> jax.Array:
        """The (N,) losses. The first call reads the data, and refuses a batch that is not sound."""
        if self._losses is None:
            parts = [losses for _, losses in self.each(Model.losses)]
            self._losses = jnp.asarray(np.concatenate(parts))
        return self._losses

    @cached_property
    def divisor(self) -> float:
        """What turns a sum over the samples into the objective's reduction."""
        return self.data.samples if self.reduction == "mean" else 1

    @cached_property
    def coupling(self) -> str | None:
        """Why the samples cannot be run apart, or `None` if they can."""
        for index, batch in self.data:
            rows = max(2, self._plan(probe, (), batch, ())[0])
            for start in range(0, batch.size, rows):
                first = max(0, min(start, batch.size - rows))  # one shape, so one compilation
                window = batch.take(slice(first, first + rows))
                if cause := find_coupling(self.model, self.params, window):
                    return f"in batch {index}, {cause}"
        return None

    def require_independent(self, what: str) -> None:
        if self.coupling:
            raise CamberError(
                f"{what} needs samples that do not affect each other, but {self.coupling}. Run the "
                "model in evaluation mode, or give each sample its own random key among the inputs."
            )

    def by_batch(self) -> Iterator["Passes"]:
        """Passes over one batch each, weighted so that their mean is the whole."""
        count = sum(1 for _ in self.data)
        for index, batch in self.data:
            part = replace(self, _losses=None)
            part.data, part.divisor = self.data.only(index, batch), self.divisor / count
            yield part

    def warn_if_flat(self) -> None:
        """A linear loss has a zero GGN, which is rarely what was meant."""
        if not any(curved for _, curved in self.each(_is_curved)):
            warn(
                "The loss has no curvature in the output, so the GGN is zero. If apply ends in a "
                "log-softmax, return the logits and move the log-softmax into the loss."
            )

    def each(
        self, kernel: Kernel, *arrays: Any, rows: int | None = None, **options: Any
    ) -> Iterator[tuple[Batch, PyTree]]:
        """Each piece of the data, of at most `rows` samples, with the kernel's result on it."""
        static = tuple(options.items())
        with progress_bar(self.progress, "camber", self.data.samples, "sample") as bar:
            for index, batch in self.data:
                for piece in self._pieces(kernel, static, batch, arrays, rows):
                    where = f"batch {index}"
                    yield piece, self._run(kernel, static, self.model, piece, arrays, where)
                    bar.update(piece.size)

    def total(
        self,
        kernel: Kernel,
        *arrays: Any,
        penalised: bool = False,
        rows: int | None = None,
        **options: Any,
    ) -> PyTree:
        """The objective's reduction of a kernel that sums over its samples."""
        total = None
        for _, result in self.each(kernel, *arrays, rows=rows, **options):
            total = result if total is None else add(total, result)
        total = divide(total, self.divisor)
        if penalised and self.penalty is not None:
            once, static = Batch(None, None, np.arange(1)), tuple(options.items())
            total = add(total, self._run(kernel, static, self.penalty, once, arrays, "the penalty"))
        return total

    @in_full_float32
    def _run(
        self, kernel: Kernel, options: Options, model: Model, batch: Batch, arrays: Any, where: str
    ) -> PyTree:
        result, finite = _compiled(kernel, options, model, self.params, batch, *arrays)
        if isinstance(finite, jax.core.Tracer) or finite:
            return result
        if not all(jnp.isfinite(x).all() for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)):
            raise CamberError("The vector holds NaN or infinity. Check how it was computed.")
        raise CamberError(
            f"The loss or a derivative of it is NaN or infinite in {where}. Check the data and the "
            "parameters; `jax.debug_nans` finds the operation."
        )

    def _pieces(
        self, kernel: Kernel, options: Options, batch: Batch, arrays: Any, limit: int | None
    ) -> Iterator[Batch]:
        rows, whole = self._plan(kernel, options, batch, arrays, limit)
        if rows < batch.size and not self.coupling:
            yield from (batch.take(slice(i, i + rows)) for i in range(0, batch.size, rows))
            return
        if rows < batch.size:
            advice = f"It cannot be cut: {self.coupling}. Use smaller batches, or raise `memory`."
            what = f"A batch of {batch.size} samples"
            require_fit(what, whole, advice, device=self.device, budget=self.memory)
        yield batch

    @in_full_float32
    def _plan(
        self, kernel: Kernel, options: Options, batch: Batch, arrays: Any, limit: int | None = None
    ) -> tuple[int, int]:
        """The samples to run at once, and the bytes that the whole batch would take."""
        key = (kernel, options, signature((batch, arrays)), limit)
        if key not in self._sizes:
            traced = _compiled.trace(kernel, options, self.model, self.params, batch, *arrays)
            whole = footprint(traced.jaxpr.jaxpr)
            rows = min(batch.size, self.micro_batch or batch.size, limit or batch.size)
            fitting = max(1, batch.size * self.budget // whole)
            if fitting < rows:
                rows = 1 << (fitting.bit_length() - 1)  # few shapes, so few compilations
            self._sizes[key] = rows, whole
        return self._sizes[key]
