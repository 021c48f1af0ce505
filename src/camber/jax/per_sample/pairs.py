"""The inner products between the gradients of all pairs of samples."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp

from camber.jax.meshes import automatically
from camber.jax.passes import Kernel, Passes, joined
from camber.jax.per_sample.factored import Gradients


@partial(jax.jit, static_argnums=2)
def _block(first: Gradients, second: Gradients, outputs: str) -> jax.Array:
    full = automatically(Gradients.inner, first, second)
    if outputs == "full":
        return full.reshape(full.shape[0] * full.shape[1], -1)
    diagonal = jnp.diagonal(full, axis1=1, axis2=3)
    return diagonal if outputs == "diagonal" else diagonal.sum(2)


def _bands(parts: Iterator[Gradients], budget: int) -> Iterator[list[Gradients]]:
    band, held = [], 0
    for part in parts:
        band.append(part)
        held += sum(x.nbytes for x in jax.tree.leaves(part))
        if held > budget:
            yield band
            band, held = [], 0
    if band:
        yield band


def pairwise(kernel: Kernel, a: Passes, b: Passes | None, outputs: str) -> jax.Array:
    """The inner products of what a kernel gives, for `outputs` as in `ntk`. Without `b` it is `a`.

    If the gradients of `a` do not fit, each band of them takes a pass over `b`.
    """

    def each(passes: Passes) -> Iterator[Gradients]:
        return (gradients for _, gradients in passes.each(kernel, mode="sample"))

    rows: list[list[jax.Array]] = []
    seen = 0
    for band in _bands(each(a), a.budget // 2):
        first = len(rows)
        seen += sum(part.lead[1] for part in band)
        if b is not None:
            others = each(b)
        else:
            others = iter(band) if seen == a.data.samples else islice(each(a), first, None)
        rows += [[] for _ in band]
        for column, other in enumerate(others, first):
            for row, part in enumerate(band, first):
                if b is not None or row <= column:
                    rows[row].append(_block(part, other, outputs))
    if b is None:  # Each row begins at the diagonal.
        rows = [[rows[j][i - j].swapaxes(0, 1) for j in range(i)] + x for i, x in enumerate(rows)]
    return joined([joined(row, 1) for row in rows])
