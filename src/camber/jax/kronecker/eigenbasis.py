"""Kronecker operators under `jit`: as pytrees, their eigenvectors, and gradients in that basis."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from camber.base.errors import CamberError
from camber.jax.per_sample.factored import Factored, Formed, Gradients, Linear, Lookup
from camber.jax.per_sample.views import Site
from camber.jax.trees import Leaves
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.linalg.kronecker.factor import Factor
from camber.linalg.layout import Layout


def _flatten(K: KroneckerOperator) -> tuple[Any, Any]:
    """Each distinct factor with its decomposition if it has one, and any refitted eigenvalues."""
    if "_flattened" in vars(K):
        return vars(K)["_flattened"]
    factors = list({id(side): side for block in K.parts for side in block.sides}.values())
    places = {id(side): index for index, side in enumerate(factors)}
    forms = tuple(
        (block.run, block.arrangement, block.bias, tuple(places[id(s)] for s in block.sides))
        for block in K.parts
    )
    arrays = [(side.entries(), vars(side).get("eigen")) for side in factors]
    eigenvalues = [block.eigenvalues for block in K.parts]
    return (arrays, eigenvalues), (tuple(K.layout.shapes.items()), forms)


def _unflatten(structure: Any, children: Any) -> KroneckerOperator:
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(children) or [None]):
        # JAX also builds trees of shapes and of placeholders, and only takes them apart again.
        shell = object.__new__(KroneckerOperator)
        vars(shell)["_flattened"] = children, structure
        return shell
    (shapes, forms), (arrays, eigenvalues) = structure, children
    factors = [Factor(array) for array, _ in arrays]
    for factor, (_, eigen) in zip(factors, arrays, strict=True):
        if eigen is not None:
            factor.eigen = eigen
    blocks = []
    for (run, arrangement, bias, places), values in zip(forms, eigenvalues, strict=True):
        output, input = [*(factors[index] for index in places), None][:2]
        assert output is not None
        block = KroneckerBlock(
            run, output.array, input and input.array, arrangement=arrangement, bias=bias
        )
        blocks.append(block.replace(output=output, input=input, eigenvalues=values))
    return KroneckerOperator(Layout(dict(shapes)), blocks)


jax.tree_util.register_pytree_node(KroneckerOperator, _flatten, _unflatten)


@jax.custom_jvp
def _eigh(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrices)
    return values, vectors


@_eigh.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise CamberError(
        "This result uses the eigenvectors of Kronecker factors, which have no stable derivative. "
        "Apply jax.lax.stop_gradient to the parameters that the factors are taken at."
    )


@jax.jit
def _eigen(factor: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """`Factor.eigen`, without the checks that need values."""
    if factor.ndim == 2:
        return factor, None
    size = jnp.abs(factor).max((1, 2), keepdims=True)
    values, vectors = _eigh(factor / jnp.where(size > 0, size, 1))
    # Rounding pushes the zeros of a rank-deficient factor below 0.
    floor = -(jnp.finfo(values.dtype).eps ** 0.5) * jnp.abs(values).max(1, keepdims=True)
    return jnp.where((values < 0) & (values > floor), 0, values) * size[..., 0], vectors


def decomposed(K: KroneckerOperator, blocks: Iterable[int] | None = None) -> KroneckerOperator:
    """The operator, which then holds the eigenvectors of these blocks. Default: of all."""
    for block in K.parts if blocks is None else (K.parts[index] for index in blocks):
        for side in block.sides:
            if "eigen" not in vars(side):
                side.eigen = _eigen(side.entries())
    return K


def to_matrices(
    K: KroneckerOperator, block: KroneckerBlock, leaves: Leaves, lead: Any
) -> jax.Array:
    """A block's (*lead, G, O, I) entries of (*lead, …) arrays like the parameters."""
    by_name = dict(zip(K.layout.shapes, leaves, strict=True))
    runs = (by_name[run.name].reshape(*lead, -1)[..., run.start : run.stop] for run in block.runs)
    return block.to_matrices(*runs)


def in_eigenbasis(K: KroneckerOperator, gradients: Gradients) -> list[Factored]:
    """Q_Bᵀ g Q_A for each block. One that does not hold its eigenvectors is not rotated."""
    held = [all("eigen" in vars(side) for side in block.sides) for block in K.parts]
    bases = [b.eigenbases() if own else (None, None) for b, own in zip(K.parts, held, strict=True)]
    return in_bases(K, gradients, bases)


def in_bases(K: KroneckerOperator, gradients: Gradients, bases: Sequence[Any]) -> list[Factored]:
    """Lᵀ g R for each block's pair of (G, O, ·) and (G, I, ·) matrices. It is factored if g is.

    `None` stands for the identity.
    """
    names, formed = list(K.layout.shapes), gradients.formed()  # The compiler drops what is unused.
    parts = {
        Run(names[part.site.name], run.start, run.stop): part
        for run, part in gradients.parts().items()
    }

    def rotated(block: KroneckerBlock, left: Any, right: Any) -> Factored:
        if (part := _factored(block, parts, left, right)) is not None:
            return part
        matrices = to_matrices(K, block, formed, gradients.lead)
        matrices = matrices if right is None else matrices @ right
        return Formed(Site.plain(block.run), matrices if left is None else left.mT @ matrices)

    return [rotated(block, *pair) for block, pair in zip(K.parts, bases, strict=True)]


def _factored(
    block: KroneckerBlock, parts: dict[Run, Factored], left: Any, right: Any
) -> Factored | None:
    """The rotated factors, if the gradient has the block's own structure."""
    part = parts.get(block.run)
    if not isinstance(part, Linear | Lookup) or part.site.arrangement() != block.arrangement:
        return None
    groups, outputs, inputs = part.site.shape
    if block.shape != (groups, outputs, inputs + (block.bias is not None)):
        return None
    if block.bias and not (block.bias in parts and parts[block.bias].site.weight == part.site):
        return None
    s = part.cotangents if left is None else jnp.einsum("kntgo,gop->kntgp", part.cotangents, left)
    if isinstance(part, Lookup):
        if right is None:
            return Lookup(part.site, s, part.indices)
        rows = jnp.take(right[0], part.indices, 0, mode="fill", fill_value=0)
        return Linear(part.site, s, rows[:, :, None])
    a = part.inputs
    a = a if block.bias is None else jnp.concatenate([a, jnp.ones_like(a[..., :1])], 3)
    return Linear(part.site, s, a if right is None else jnp.einsum("ntgi,gij->ntgj", a, right))
