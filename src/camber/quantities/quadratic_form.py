"""gₙᵀ (C + δ)⁻¹ gₙ for each sample, from factored gradients.

With the loss's gradients it is self-influence, and with an output's it is a predictive variance.
In the eigenbasis of C it is a weighted sum of squares. A linear map's gradient Σₜ sₜaₜᵀ gets there
by rotating s and a. With one row for each sample it is never formed, as (saᵀ)² = s²(a²)ᵀ.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camber.base.errors import CamberError, InvalidArgument
from camber.capture.capture import Gradients
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.per_sample.factored import Factored
from camber.per_sample.gradient import SampleGradient
from camber.per_sample.inputs import ALL, Inputs
from camber.per_sample.linear import Linear, rotated
from camber.per_sample.lookup import Lookup
from camber.quantities.kronecker.sites import Site, find_sites

Number = float | Tensor
Damping = Number | Mapping[str, Number] | Sequence[Number]
Cache = dict[Any, Tensor]


class Term(NamedTuple):
    """A block's share of the form for some samples, which is Σ weights · coordinates².

    Attributes:
        coordinates: (n, K), to be read only.
        weights: (k, K) or (k, n, K), for k dampings. They do not depend on the cotangent.
    """

    name: str
    samples: slice
    coordinates: Tensor
    weights: Tensor

    def value(self) -> Tensor:
        """(n, k)."""
        squares = self.coordinates.square()
        if self.weights.ndim == 2:
            return squares @ self.weights.T
        return torch.linalg.vecdot(squares, self.weights).T


class QuadraticForm:
    """gₙᵀ (C + δ)⁻¹ gₙ, a layer at a time, so that a reducer can stream.

        form = QuadraticForm(collect(train, EKFAC()), 1e-3)   # Once: it decomposes C.

        def update(self, micro_batch, gradients, column):     # In a reducer.
            for name, values in form(gradients).items():
                self.totals += values                         # (N,)

    No scale is applied. A reducer's gradients are those of the summed loss, so multiply by
    `counts.sample_scale**2` for the gₙ of the manual. The form holds one number for each parameter
    entry, and works in chunks that fit the gradients' workspace.

    Args:
        curvature: C, as a Kronecker operator (EKFAC, tied weights and joint biases too), or as
            its diagonal in a dict by parameter name. It must have the gradients' type and device.
        damping: δ, as one number, a dict with one for each parameter, or a sequence with one for
            each of `curvature.parts` (each of a diagonal's parameters). For a diagonal, each may
            also be a tensor of the parameter's shape. It is not differentiated.
        multiples: (k,) factors m. The results then get a last axis, for the dampings m · δ.

    Raises:
        CamberError: If C + δ is not positive definite.
    """

    def __init__(
        self,
        curvature: KroneckerOperator | Mapping[str, Tensor],
        damping: Damping,
        multiples: Sequence[float] | None = None,
    ) -> None:
        self._has_multiples, factors = multiples is not None, multiples or [1.0]
        self._blocks: dict[str, list[KroneckerBlock]] = {}
        self._weights: dict[Run | str, Tensor] = {}  # (k, …) reciprocals of damped eigenvalues.
        with torch.no_grad():
            if isinstance(curvature, KroneckerOperator):
                owners = [[run.name for run in block.runs] for block in curvature.parts]
                for block, own in zip(curvature.parts, _by_block(damping, owners), strict=True):
                    spectra = [block.positive_spectrum(m * float(own)) for m in factors]
                    self._weights[block.run] = torch.stack(spectra).reciprocal_()
                    for run in block.runs:
                        self._blocks.setdefault(run.name, []).append(block)
            else:
                dampings = _by_block(damping, [[name] for name in curvature])
                for (name, diagonal), own in zip(curvature.items(), dampings, strict=True):
                    damped = torch.stack([diagonal + m * own for m in factors])
                    self._weights[name] = _positive(damped.contiguous(), name).reciprocal_()

    def __call__(self, gradients: Gradients, cache: Cache | None = None) -> dict[str, Tensor]:
        """The (N,) share of each of these parameters. All layers' shares add up to the form.

        The share of a bias that has a joint block with its weight is under the weight's name.

        Args:
            gradients: What a reducer's `update` gets: one layer, several, or all.
            cache: If a micro-batch has several cotangents, a dict that is empty at its start. It
                keeps what depends on the layers' inputs alone.
        """
        shares: dict[str, Tensor] = {}
        for term in self.terms(gradients, cache):
            value = term.value()
            if term.name not in shares:
                shares[term.name] = value.new_zeros(gradients[term.name].samples, value.shape[1])
            shares[term.name][term.samples] += value
        return shares if self._has_multiples else {name: x[:, 0] for name, x in shares.items()}

    def terms(self, gradients: Gradients, cache: Cache | None = None) -> Iterator[Term]:
        """The parts of the form. For two cotangents, Σ weights · u · v gives gₙᵀ (C + δ)⁻¹ hₙ."""
        gradients = {name: g for name, g in gradients.items() if 0 not in g.shape}
        if unknown := [n for n in gradients if n not in self._blocks and n not in self._weights]:
            raise InvalidArgument(f"The curvature has no block for {unknown[0]}.")
        if not self._blocks:
            for name, gradient in gradients.items():
                yield from _diagonal_terms(name, gradient, self._weights[name], cache)
            return
        sites: dict[Run, list[tuple[Site, list[Factored]]]] = {}
        for site, uses in find_sites(gradients).items():
            sites.setdefault(site.run, []).append((site, uses))
        for run, block in {b.run: b for name in gradients for b in self._blocks[name]}.items():
            if missing := [own.name for own in block.runs if own.name not in gradients]:
                raise CamberError(
                    f"{missing[0]} has a joint block with another parameter, but the model does "
                    'not use the two together here. Collect the curvature with bias="separate".'
                )
            weights, terms = self._weights[run], None
            if len(own := sites.get(run, [])) == 1 and _fits(block, own[0][0], sites):
                terms = _factored_terms(block, *own[0], weights, cache)
            yield from _materialized_terms(block, gradients, weights) if terms is None else terms


def _by_block(damping: Damping, owners: list[list[str]]) -> list[Number]:
    """One damping for each block, given the names of the parameters in each."""
    if isinstance(damping, Sequence):
        if len(damping) != len(owners):
            raise InvalidArgument(f"There are {len(damping)} dampings for {len(owners)} blocks.")
        return list(damping)
    if not isinstance(damping, Mapping):
        return [damping] * len(owners)
    for names in owners:
        if missing := [name for name in names if name not in damping]:
            raise InvalidArgument(f"damping has no entry for {missing[0]}.")
        if len(names) > 1 and float(damping[names[0]]) != float(damping[names[1]]):
            raise InvalidArgument(f"{' and '.join(names)} share a block, and so need one damping.")
    return [damping[names[0]] for names in owners]


def _positive(damped: Tensor, name: str) -> Tensor:
    if not bool((damped > 0).all()):
        raise CamberError(f"The damped diagonal of {name} is not positive. Use a larger damping.")
    return damped


def _fits(block: KroneckerBlock, site: Site, sites: Mapping[Run, list[Any]]) -> bool:
    """Whether the site reads the weight as the block does, and has the block's bias if any."""
    if site.role == "bias" or block.input is None or site.arrangement() != block.arrangement:
        return False
    if block.shape != (*site.view.size[:2], site.inputs + (block.bias is not None)):
        return False
    return block.bias is None or [own.weight for own, _ in sites.get(block.bias, [])] == [site]


def _diagonal_terms(
    name: str, gradient: SampleGradient, weights: Tensor, cache: Cache | None
) -> Iterator[Term]:
    use = gradient.whole
    weights = use.view.within(weights, 1)
    if isinstance(use, Lookup):
        yield _table_term(name, use, weights)
    elif isinstance(use, Linear) and use.has_one_row:
        weights = weights.reshape(len(weights), *use.cotangents.shape[2:], -1)
        yield _one_row_term(name, use, weights, cache, name)
    else:
        yield from _chunked_terms(name, use, gradient.samples, weights)


def _factored_terms(
    block: KroneckerBlock, site: Site, uses: list[Factored], weights: Tensor, cache: Cache | None
) -> Iterator[Term] | None:
    """The terms from rotated cotangents and inputs, or `None` if that is not the cheaper way."""
    (outputs, inputs), offset = block.eigenbases(), None
    use = uses[0].joined(uses[1:]) if len(uses) > 1 else uses[0]
    if isinstance(use, Lookup) and inputs is None:
        table = use.project(outputs, None)
        assert table is not None
        return iter([_table_term(site.name, table, weights[:, 0].mT)])
    if not isinstance(use, Linear) or (inputs is None and block.bias is not None):
        return None
    (samples, rows), (_, height, width) = use.cotangents.shape[:2], block.shape
    left, right = height * (outputs is not None), width * (inputs is not None)
    if rows * (left * height + right * width) > height * width * (left + right):
        return None
    if len(site.view.size) > 3:  # The block is in the storage's order, and the use in the view's.
        order = site.in_parameter_order(torch.arange(site.inputs, device=weights.device)).argsort()
    else:
        order = slice(site.inputs)  # type: ignore[assignment]
    if inputs is None:
        weights = weights[..., order]
    else:
        inputs, offset = inputs[:, order], None if block.bias is None else inputs[:, -1]
    projected, key = use.project(outputs, inputs, offset), (site, *(own.anchor for own in uses))
    if projected.has_one_row:
        return iter([_one_row_term(site.name, projected, weights, cache, key)])
    if cache is not None and inputs is not None:
        _keep_inputs(projected, cache, key)
    return _chunked_terms(site.name, projected, samples, weights)


def _keep_inputs(use: Linear, cache: Cache, key: Any) -> None:
    """Has the use read its inputs from the cache, if there is room for them."""
    workspace = use.workspace
    if key not in cache:
        size = use.inputs.shape[0] * use.inputs.entries_each * workspace.like.element_size()
        if size + sum(kept.nbytes for kept in cache.values()) > workspace.memory // 8:
            return
        cache[key] = use.inputs[ALL]
    use.inputs = Inputs.of(cache[key], workspace.like)


def _one_row_term(name: str, use: Linear, weights: Tensor, cache: Cache | None, key: Any) -> Term:
    """Σᵢⱼ wᵢⱼ sᵢ² aⱼ², for (k, G, O, I) weights w. The sum over j serves every cotangent."""
    if cache is None or (summed := cache.get(key)) is None:
        squares = use.inputs[ALL][:, 0].square().transpose(0, 1)  # (G, N, I)
        summed = (squares @ weights.mT).transpose(1, 2).flatten(2)
        if cache is not None:
            cache[key] = summed
    return Term(name, ALL, use.cotangents.flatten(1), summed)


def _table_term(name: str, use: Lookup, weights: Tensor) -> Term:
    """For (k, rows, O) weights. Only the rows that a sample looks up enter its sum."""
    rows, values = use.merged()
    return Term(name, ALL, values.flatten(1), weights[:, rows].flatten(2))


def _chunked_terms(name: str, use: Factored, samples: int, weights: Tensor) -> Iterator[Term]:
    weights = weights.reshape(len(weights), -1)
    for chunk in use.workspace.chunks(samples, use.working_entries + use.view.entries):
        yield Term(name, chunk, use.materialize(chunk).reshape(-1, weights.shape[1]), weights)


def _materialized_terms(
    block: KroneckerBlock, gradients: Gradients, weights: Tensor
) -> Iterator[Term]:
    """The terms from the gradients themselves: of a bias, a tied weight, or a small filter."""
    gradient, (outputs, inputs) = gradients[block.run.name], block.eigenbases()
    each = gradient.whole.working_entries + 2 * block.run.length
    for chunk in gradient.workspace.chunks(gradient.samples, each):
        count = chunk.stop - chunk.start
        entries = (
            gradients[run.name].materialize(chunk).reshape(count, -1)[:, run.start : run.stop]
            for run in block.runs
        )
        matrices = block.to_matrices(*entries).movedim(2, 1)  # (n, O, G, I)
        matrices = rotated(rotated(matrices, inputs).transpose(1, 3), outputs)  # (n, I, G, O)
        coordinates = matrices.permute(0, 2, 3, 1).reshape(count, -1)
        yield Term(block.run.name, chunk, coordinates, weights.flatten(1))
