"""Passes over the data: split batches to fit, run compiled kernels on them, and sum the results.

A kernel is a function `(model, params, batch, *arrays, **options)` that knows only its batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from camber.base.errors import CamberError, InvalidArgument, warn
from camber.base.float32 import in_full_float32
from camber.base.memory import require_fit
from camber.base.progress import progress_bar
from camber.jax import probes
from camber.jax.data import Data
from camber.jax.meshes import automatically
from camber.jax.model import Batch, Functions, Model
from camber.jax.per_sample.columns import verdicts
from camber.jax.tracing.graph import footprint
from camber.jax.trees import (
    Leaves,
    PyTree,
    checksum,
    is_real,
    is_traced,
    is_under_jit,
    result_type,
    signature,
)
from camber.linalg.layout import Layout

Kernel = Callable[..., PyTree]

# How a kernel runs the model: on its batch as a whole, or under vmap on each sample. "either" is
# for a kernel that sums over samples, and takes a batch that cannot be split in one go.
Mode = Literal["batch", "sample", "either"]

# Per-sample gradients that are formed should stay in the CPU's cache. So a batch whose footprint
# exceeds these bytes is split, though not into fewer samples than these.
_CACHED, _FEWEST = 2**28, 16
ONCE = Batch(None, None, np.arange(1))  # the batch that a penalty is run on


class _NotFinite(CamberError):
    """A kernel has returned a NaN or an infinity."""


@dataclass(frozen=True)
class _Job:
    """A kernel with its options: the part of a call that compiled code is specialised to."""

    kernel: Kernel
    options: tuple[tuple[str, Any], ...]


# A kernel that reads none of its arrays would lose their mesh, were they dropped.
@partial(jax.jit, static_argnums=0, keep_unused=True)
def _compiled(job: _Job, model: Model, *arrays: Any) -> tuple[PyTree, Any]:
    """The kernel's result, and whether it is finite."""

    def run(*given: Any) -> tuple[PyTree, Any]:
        result = job.kernel(*given, **dict(job.options))
        return result, jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(result)]).all()

    return automatically(run, model, *arrays)


@jax.jit
def add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


@jax.jit
def divide(tree: PyTree, divisor: float) -> PyTree:
    return jax.tree.map(lambda leaf: leaf / divisor, tree)


def joined(parts: list[PyTree], axis: int = 0) -> PyTree:
    """The results of the micro-batches, one after the other."""
    return jax.tree.map(lambda *own: jnp.concatenate(own, axis) if own[1:] else own[0], *parts)


@dataclass(frozen=True, eq=False)
class Passes:
    """Everything that an `Objective` consists of, and the loop over its data.

    Attributes:
        params: The parameters' leaves, with `structure` as their pytree and `layout` as names.
        divisor: What turns a sum over the samples into the objective's reduction.
        budget: The bytes for the work on one micro-batch: `memory`, or its default.
        weights: (N,) each sample's number of terms, if the objective is a mean over terms.
        key: The source of all Monte-Carlo samples, unless it would be a constant of a `jit`.
        reads_output: Whether kernels read each sample's output, and not only its loss.
    """

    functions: Functions
    penalty: Functions | None
    params: Leaves
    structure: Any
    layout: Layout
    data: Data
    divisor: float
    micro_batch: int | None
    memory: int | None
    budget: int
    device: Any
    key: Any
    progress: bool | None
    weights: Any = None
    reads_output: bool = False
    _footprints: dict[Any, int] = field(default_factory=dict)
    _known: dict[str, Any] = field(default_factory=dict, init=False)

    @cached_property
    def dtype(self) -> Any:
        return result_type(self.params)

    @property
    def eps(self) -> float:
        """That of the coarsest parameter type, in which a half-precision model is run."""
        return max(float(jnp.finfo(leaf.dtype).eps) for leaf in self.params)

    @property
    def scale(self) -> float:
        """ℓₙ over what the user's loss returns for sample n."""
        return 1.0 if self.weights is None else len(self.weights) / float(self.weights.sum())

    @property
    def losses(self) -> jax.Array:
        """The (N,) losses. Computing them refuses data that gives a NaN or an infinity."""
        if (losses := self._known.get("losses")) is None:
            losses = joined([own for _, own in self.each(Model.losses)])
        if not is_traced(losses):
            self._known["losses"] = losses
        return losses

    def key_for(self, samples: int | None) -> Any:
        """The key for that many Monte-Carlo samples."""
        if samples is not None and self.key is None:
            raise CamberError(
                "Under jit, Monte-Carlo samples need a `seed`, or each call would repeat the same "
                "draws. Pass the objective a key or the number of the step."
            )
        return None if samples is None else self.key

    def obstacle(self, batch: Batch, size: int = 1) -> str | None:
        """Why `size` of the batch's samples may not be run alone, if so."""
        return self.functions.obstacle(batch, size, self.reads_output)

    @cached_property
    def checksum(self) -> int:
        """Of the parameters and the state."""
        return checksum((self.params, self.functions.state))

    def require_same_model(self, other: "Passes") -> None:
        """Refuses other parameters or another state. Under `jit`, only shapes can be compared."""
        held = [(own.params, own.functions.state) for own in (self, other)]
        is_comparable = self is not other and not is_traced(held)
        with jax.ensure_compile_time_eval():
            is_same = not is_comparable or self.checksum == other.checksum
        if self.layout != other.layout or not is_same:
            raise InvalidArgument("The two objectives must have the same `params` and `state`.")

    def require_values(self, what: str) -> None:
        if is_under_jit() or is_traced((self.params, self.functions.state)):
            raise CamberError(
                f"{what} cannot run under jax.jit, jax.grad or jax.vmap, as its steps depend on "
                "the values. Call it outside: its passes are compiled in any case."
            )

    def require_parameters(self) -> None:
        """Refuses an objective that has no derivative in them."""
        parts = (self.functions,) if self.reads_output else (self.functions, self.penalty)
        if not any(part and part.uses_parameters(self.reads_output) for part in parts):
            what = "output" if self.reads_output else "loss"
            raise CamberError(
                f"The {what} depends on none of the parameters, so all its derivatives are zero. "
                "apply must use its first argument, not a copy of the parameters that it closes "
                "over, and not only under stop_gradient."
            )
        if "is linear" not in self._known:
            for part in filter(None, parts):
                part.require_linear_rules()
            self._known["is linear"] = True

    @in_full_float32
    def require_independent(self, what: str) -> None:
        """Refuses batches whose samples are seen to affect each other.

        A batch that is not proved independent is run again with half its samples replaced, and
        the other half must keep every bit. Passing this proves nothing and allows nothing: such a
        batch is still never split, so its results are the derivatives of each sample's loss.
        """
        for index, batch in self.data:
            if not (obstacle := self.obstacle(batch)):
                continue
            read = probes.outputs_and_slopes if self.reads_output else probes.losses_and_slopes
            run = partial(probes.probe, read, self.functions.model(batch), self.params)
            self.functions.model(batch).program.require_unchanged()
            if is_traced(found := run(batch)):
                raise CamberError(
                    f"{what} needs samples that do not affect each other, and under jit, grad and "
                    f"vmap that must follow from the trace. Here {obstacle}. Run the model in "
                    "evaluation mode, give each sample its own dropout key, or call it outside."
                )
            before, rows = np.asarray(found), np.arange(batch.size)
            for kept in (rows % 2 == 0, rows % 2 == 1):
                after = np.asarray(run(batch.take(np.where(kept, rows, (rows - 1) % batch.size))))
                if not np.array_equal(before[:, kept], after[:, kept], equal_nan=True):
                    raise CamberError(
                        f"{what} needs samples that do not affect each other, but in batch {index} "
                        f"a sample's loss changes when other samples are replaced: {obstacle}. "
                        "Batch normalisation in training mode does that, and so does a loss that "
                        "compares samples. Run the model in evaluation mode."
                    )

    def by_batch(self) -> Iterator["Passes"]:
        """Passes over one batch each, weighted so that their mean is the whole."""
        count = sum(1 for _ in self.data)
        for index, batch in self.data:
            yield replace(self, data=self.data.only(index, batch), divisor=self.divisor / count)

    def apart(self) -> Iterator[tuple[Batch, "Passes"]]:
        """One pass, in which each batch comes with the passes over it alone."""
        with progress_bar(self.progress, "camber", self.data.samples, "sample") as bar:
            for index, batch in self.data:
                yield batch, replace(self, data=self.data.only(index, batch), progress=False)
                bar.update(batch.size)

    def warn_if_linear(self) -> None:
        """A linear loss has a zero GGN, which is rarely what was meant."""
        if "is curved" not in self._known and not is_under_jit():
            each = (own for _, own in self.each(probes.is_curved))
            self._known["is curved"] = any(is_traced(own) or own for own in each)
        if not self._known.get("is curved", True):
            warn(
                "The loss has no curvature in the output, so the GGN is zero. If apply ends in a "
                "log-softmax, return the logits and move the log-softmax into the loss."
            )

    def root_verdicts(self, *, summed: bool) -> tuple[bool, bool]:
        """Whether the loss Hessian has a root that can be computed, and whether it is convex.

        Under `jit` both are taken to hold, and results are NaN if they do not.
        """
        if is_under_jit():
            return True, True
        parts = self.each(verdicts, mode="either" if summed else "sample", summed=summed)
        found = [own for _, own in parts]
        exists, is_convex = (True, True) if is_traced(found) else np.all(found, axis=0)
        return bool(exists), bool(is_convex)

    @contextmanager
    def needing_root(self, what: str, *, summed: bool) -> Iterator[None]:
        """Names the cause if a result is NaN because the loss Hessian has no root."""
        try:
            yield
        except _NotFinite:
            exists, is_convex = self.root_verdicts(summed=summed)
            if exists and is_convex:
                raise
            cause = (
                "the loss is not convex in the output. Use GGN() or DiagGGN(), which are exact"
                if not is_convex
                else "above 1,024 outputs only cross-entropies, elementwise losses and their sums "
                "have one that can be computed. Use GGN() or DiagGGN()"
            )
            raise CamberError(f"{what} needs a root of the loss Hessian, but {cause}.") from None

    def each(
        self, kernel: Kernel, *arrays: Any, mode: Mode = "batch", **options: Any
    ) -> Iterator[tuple[Batch, PyTree]]:
        """One pass: each micro-batch, with the kernel's result on it."""
        job = _Job(kernel, tuple(options.items()))
        with progress_bar(self.progress, "camber", self.data.samples, "sample") as bar:
            for index, batch in self.data:
                for model, part in self._micro_batches(job, batch, arrays, mode):
                    yield part, self._run(job, model, part, arrays, f"batch {index}")
                    bar.update(part.size)

    def total(
        self,
        kernel: Kernel,
        *arrays: Any,
        penalised: bool = False,
        mode: Mode = "batch",
        **options: Any,
    ) -> PyTree:
        """The objective's reduction of a kernel that sums over its samples."""
        total = None
        for _, result in self.each(kernel, *arrays, mode=mode, **options):
            total = result if total is None else add(total, result)
        total = divide(total, self.divisor)
        if penalised and self.penalty is not None:
            job, model = _Job(kernel, tuple(options.items())), self.penalty.model(ONCE)
            total = add(total, self._run(job, model, ONCE, arrays, "the penalty"))
        return total

    @in_full_float32
    def _run(self, job: _Job, model: Model, batch: Batch, arrays: Any, where: str) -> PyTree:
        self._footprint(job, model, batch, arrays)
        held = (x for x in model.arrays if isinstance(x, jax.Array) and not is_traced(x))
        if any(x.is_deleted() for x in held):
            raise CamberError(
                "A large array that apply or loss closes over has been donated or deleted. Build a "
                "new objective, or let the function close over a copy."
            )
        result, finite = _compiled(job, model, self.params, batch, *arrays)
        if isinstance(finite, jax.core.Tracer) or finite:
            return result
        if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(arrays) if is_real(x)):
            raise CamberError("The vector holds NaN or infinity. Check how it was computed.")
        raise _NotFinite(
            f"The loss or a derivative of it is NaN or infinite in {where}. Check the data and the "
            "parameters; `jax.debug_nans` finds the operation."
        )

    def _micro_batches(
        self, job: _Job, batch: Batch, arrays: Any, mode: Mode
    ) -> Iterator[tuple[Model, Batch]]:
        functions, whole = self.functions, self.functions.model(batch)
        obstacle = None if mode == "batch" else self.obstacle(batch)
        if mode == "sample" or (mode == "either" and not obstacle):
            model, batch = (
                (whole, batch.unsplit()) if obstacle else (functions.model(batch, 1), batch)
            )
            most = min(batch.size, self.micro_batch or batch.size)
            first = batch if most == batch.size else batch.take(slice(most))
            needed = self._footprint(job, model, first, arrays)
            size = _fitting(most, needed, self.budget)
            # Under `jit` each part would be compiled anew, and on a mesh it would idle devices.
            if isinstance(self.device, jax.Device) and not is_under_jit():
                size = min(size, max(_FEWEST, _fitting(most, needed, _CACHED)))
            yield from ((model, part) for part in _split(batch, size))
            return
        batch = batch.unsplit() if obstacle else batch
        needed = self._footprint(job, whole, batch, arrays)
        size = min(_fitting(batch.size, needed, self.budget), self.micro_batch or batch.size)
        for part_size in {size, batch.size % size} - {0}:
            obstacle = obstacle or self.obstacle(batch, part_size)
        if not obstacle:
            yield from ((functions.model(part), part) for part in _split(batch, size))
            return
        if size < batch.size:
            advice = f"It cannot be split: {obstacle}. Use smaller batches, or raise `memory`."
            what = f"A batch of {batch.size} samples"
            require_fit(what, needed, advice, device=self.device, budget=self.memory)
        yield whole, batch

    @in_full_float32
    def _footprint(self, job: _Job, model: Model, batch: Batch, arrays: Any) -> int:
        """The bytes that a call takes. This is where its kernel is first traced."""
        key = job, id(model.program), signature((batch, arrays))
        if key not in self._footprints:
            model.program.require_unchanged()
            traced = _compiled.trace(job, model, self.params, batch, *arrays)
            self._footprints[key] = footprint(traced.jaxpr)
        return self._footprints[key]


def _fitting(size: int, needed: int, budget: int) -> int:
    """How many samples fit in the budget, if `size` of them take `needed` bytes."""
    fitting = max(1, size * budget // max(1, needed))
    # A power of two, so that few shapes occur and need compiling.
    return size if fitting >= size else 1 << (fitting.bit_length() - 1)


def _split(batch: Batch, size: int) -> Iterator[Batch]:
    if size >= batch.size:
        return iter([batch])
    return (batch.take(slice(start, start + size)) for start in range(0, batch.size, size))
