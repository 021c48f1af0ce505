"""Kronecker factors: A from the inputs of each site, and B from its cotangents.

A batch that cannot be split is one unit with many outputs. Its rows count all the same.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp

from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.base.quantities import EKFAC, KroneckerQuantity
from camber.jax.kronecker.eigenbasis import decomposed, in_eigenbasis
from camber.jax.model import Batch, Model
from camber.jax.passes import Passes, add, divide
from camber.jax.per_sample.capture import Capture, Target, uses_of
from camber.jax.per_sample.columns import Chunk, Columns, LossHessian, unit_columns
from camber.jax.per_sample.factored import Lookup
from camber.jax.per_sample.views import Site
from camber.jax.trees import Leaves, is_under_jit
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.assembly import LARGEST_DENSE, assemble, with_bias_input
from camber.linalg.kronecker.block import Run

Sums = dict[tuple[str, Site], jax.Array]
"""By what is summed and where: "B", "A", "rows" (their count) and "inputs" (for a joint bias)."""


def _target(quantity: KroneckerQuantity) -> Target:
    return "losses" if quantity.empirical else "output"


def _captured(
    model: Model, params: Leaves, batch: Batch, key: Any, quantity: Any, formed: frozenset[int]
) -> tuple[Capture, Columns]:
    together = batch.rows is not None
    capture = Capture(model, params, batch, _target(quantity), together=together, formed=formed)
    if not quantity.empirical:
        hessian = LossHessian(model, params, batch, capture.output, together)
        return capture, hessian.root(key, getattr(quantity, "samples", None))
    # The losses carry the scale of a mean over terms, and the squares must have it once.
    units, root = unit_columns(capture.output), 1 if model.scale is None else model.scale**0.5
    return capture, units._replace(at=lambda k: units.at(k)._replace(left=units.at(k).left / root))


def _moment(rows: jax.Array, widest: int) -> jax.Array:
    """Σ xxᵀ over (…, G, W) rows, as (G, W, W), or its (G, W) diagonal if W exceeds `widest`."""
    rows = rows.reshape(-1, *rows.shape[-2:])
    return (rows**2).sum(0) if rows.shape[-1] > widest else jnp.einsum("rgi,rgj->gij", rows, rows)


def _attention_masks(batch: Batch) -> list[jax.Array]:
    """(N, T) for each array with that name in the batch."""
    return [
        leaf.reshape(len(leaf), -1) != 0
        for path, leaf in jax.tree.leaves_with_path((batch.inputs, batch.targets))
        if jax.tree_util.keystr(path[-1:], simple=True) == "attention_mask"
    ]


def _counted(reached: jax.Array, masks: list[jax.Array]) -> jax.Array:
    """(units, T) the rows that the mask keeps or that the loss depends on. The others are padding.

    With several masks that differ, it is not known which governs a layer, so none is used.
    """
    (mask, *others), is_reached = masks, reached > 0
    if reached.shape[1] == 1:
        return jnp.ones_like(is_reached)
    if mask.size != reached.size or any(other.shape != mask.shape for other in others):
        return is_reached
    is_single = jnp.array([(other == mask).all() for other in others], bool).all()
    kept = mask.reshape(reached.shape)
    if len(reached) < len(mask):  # One unit has the whole batch's rows, and may have time first.
        turned = mask.T.reshape(reached.shape)
        is_turned = (is_reached & ~turned).sum() < (is_reached & ~kept).sum()
        kept = jnp.where(is_turned, turned, kept)
    return is_reached | (kept & is_single)


def _input_sums(site: Site, inputs: jax.Array, counted: jax.Array, quantity: Any) -> Sums:
    """For (N, T, G, I) inputs, of which (N, T) say by 1 or 0 whether they count."""
    is_pooled, count = quantity.sharing == "reduce", counted.sum()
    if is_pooled:
        each = counted.sum(1, keepdims=True)
        counted, count = counted / jnp.maximum(each, 1), (each > 0).sum().astype(counted.dtype)
    if site.role == "table":  # Its inputs are one-hot, and only the diagonal of their A is kept.
        table = Lookup(site, counted[None, :, :, None, None], inputs[..., 0, 0])
        ones = jnp.ones((1, len(inputs)), counted.dtype)
        diagonal = table.squares(ones) if is_pooled else table.sum(ones)
        return {("A", site): diagonal[0], ("rows", site): count}
    rows = jnp.where(counted[..., None, None] > 0, inputs * counted[..., None, None], 0)
    rows = rows.sum(1, keepdims=True) if is_pooled else rows
    sums = {("A", site): _moment(rows, quantity.max_factor), ("rows", site): count}
    return sums | ({("inputs", site): rows.sum((0, 1))} if quantity.bias == "joint" else {})


def _factor_sums(
    model: Model,
    params: Leaves,
    batch: Batch,
    key: Any,
    *,
    quantity: KroneckerQuantity,
    formed: frozenset[int],
    workspace: int,
) -> Sums:
    capture, columns = _captured(model, params, batch, key, quantity, formed)
    masks, widest = _attention_masks(batch), quantity.max_factor

    def term(chunk: Chunk) -> tuple[Sums, list[jax.Array]]:
        by_use, plain = capture.cotangents(chunk.left)
        dense = min(LARGEST_DENSE, widest)
        sums = {("B", part.site): _moment(part.matrices()[..., 0], dense) for part in plain}
        for site, uses in capture.sites.items():
            rows = jnp.concatenate([by_use[use] for use in uses], 2)
            rows = rows.sum(2) if quantity.sharing == "reduce" else rows
            sums["B", site] = jnp.zeros(()) if site.weight else _moment(rows, widest)
        reached = [by_use[use].any((3, 4)).sum(0) for use in capture.inputs if masks]
        return sums, reached

    sums, reached = columns.sum(term, model, workspace)
    counted = {use: jnp.ones(x.shape[:2], bool) for use, x in capture.inputs.items()}
    counted |= {use: _counted(own, masks) for use, own in zip(counted, reached, strict=False)}
    for site, uses in capture.sites.items():
        if site.role != "bias":
            inputs, own = (
                jnp.concatenate([x[u] for u in uses], 1) for x in (capture.inputs, counted)
            )
            sums |= _input_sums(site, inputs, own.astype(capture.dtype), quantity)
    return sums


def _eigenvalue_sums(
    model: Model,
    params: Leaves,
    batch: Batch,
    key: Any,
    factors: KroneckerOperator,
    *,
    quantity: KroneckerQuantity,
    formed: frozenset[int],
    workspace: int,
    refitted: tuple[int, ...],
) -> Leaves:
    """Σ (Q_Bᵀ g Q_A)² over units and columns, (G, O, I) for each of the `refitted` blocks."""
    capture, columns = _captured(model, params, batch, key, quantity, formed)

    def term(chunk: Chunk) -> Leaves:
        rotated = in_eigenbasis(factors, capture.gradients(chunk.left))
        return [rotated[index].squares(chunk.weights) for index in refitted]

    return columns.sum(term, model, workspace)


def _unstructured(passes: Passes, quantity: KroneckerQuantity) -> frozenset[int]:
    """The parameters that batches of two shapes use differently. It refuses what cannot be done."""
    models = {}
    for _, batch in passes.data:
        if (obstacle := passes.obstacle(batch)) and quantity.sharing == "reduce":
            raise CamberError(
                f'sharing="reduce" pools the rows of each sample, but {obstacle}. Run the model in '
                'evaluation mode, or use sharing="expand".'
            )
        model = passes.functions.model(batch, None if obstacle else 1)
        models[id(model.program)] = model
    layouts: dict[int, set[frozenset[Site]]] = defaultdict(set)
    for model in models.values():
        found = uses_of(model, len(passes.params), _target(quantity))
        for leaf in {*found.formed, *(site.name for site in found.sites)}:
            layouts[leaf].add(frozenset(site for site in found.sites if site.name == leaf))
        _require_room(passes, list(found.sites), quantity.max_factor)
    clashing = {leaf for leaf, own in layouts.items() if len(own) > 1}
    return frozenset(clashing)


def _require_room(passes: Passes, sites: list[Site], widest: int) -> None:
    sides = [(s, w) for s in sites if not s.weight for w in s.shape[1 : 2 + (s.role == "map")]]
    entries = sum(site.shape[0] * width**2 for site, width in sides if width <= widest)
    size, advice = 3 * entries * passes.dtype.itemsize, "Lower `max_factor`."
    require_fit("Summing the Kronecker factors", size, advice, device=passes.device)


def _assembled(passes: Passes, sums: Sums, quantity: KroneckerQuantity) -> KroneckerOperator:
    names = list(passes.layout.shapes)

    def named(site: Site) -> Site:
        return site._replace(name=names[site.name], weight=site.weight and named(site.weight))

    sums = {(what, named(site)): value for (what, site), value in sums.items()}
    outputs = divide({site: x for (what, site), x in sums.items() if what == "B"}, passes.divisor)

    def input_factor(site: Site, with_bias: bool) -> jax.Array:
        totals = sums["A", site], sums.get(("inputs", site))
        factor, mean = divide(totals, jnp.maximum(sums["rows", site], 1))
        return with_bias_input(factor, mean, quantity.max_factor) if with_bias else factor

    return assemble(
        passes.layout,
        [site for site in outputs if site.role != "plain"],
        outputs,
        input_factor,
        {site.name: block for site, block in outputs.items() if site.role == "plain"},
        is_joint=quantity.bias == "joint",
        like=jnp.zeros(0, passes.dtype, device=None if is_under_jit() else passes.device),
    )


def kronecker(passes: Passes, quantity: KroneckerQuantity, workspace: int) -> KroneckerOperator:
    """The result of `KFAC`, `KFLR` or `EKFAC`."""
    if not quantity.empirical:
        passes.warn_if_linear()
    key = passes.key_for(None if quantity.empirical else getattr(quantity, "samples", None))
    formed = _unstructured(passes, quantity)
    options: dict[str, Any] = {"quantity": quantity, "formed": formed, "workspace": workspace}
    sums: Sums = {}
    with passes.needing_root(type(quantity).__name__, summed=True):
        for _, own in passes.each(_factor_sums, key, mode="either", **options):
            sums |= own | add(*({k: x[k] for k in own if k in sums} for x in (sums, own)))
    factors = _assembled(passes, sums, quantity)
    if not isinstance(quantity, EKFAC):
        return factors
    names = list(passes.layout.shapes)
    runs = (site.run for _, site in sums if site.role != "plain")
    structured = {Run(names[run.name], run.start, run.stop) for run in runs}  # type: ignore[call-overload]
    refitted = tuple(k for k, block in enumerate(factors.parts) if block.run in structured)
    factors = decomposed(factors, refitted)
    values = passes.total(
        _eigenvalue_sums, key, factors, mode="either", refitted=refitted, **options
    )
    blocks = list(factors.parts)
    for index, own in zip(refitted, values, strict=True):
        blocks[index] = blocks[index].with_eigenvalues(own)
    return KroneckerOperator(factors.layout, blocks)
