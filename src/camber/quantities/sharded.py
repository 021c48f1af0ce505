"""What `collect` does differently for a sharded model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from camber.base import quantities as q
from camber.base.errors import CamberError
from camber.capture.capture import Gradients
from camber.linalg.kronecker.block import KroneckerBlock
from camber.linalg.layout import Layout
from camber.per_sample.factored import Factored
from camber.quantities.job import Job
from camber.quantities.kronecker.assembly import assemble
from camber.quantities.kronecker.eigenvalues import EigenvalueReducer
from camber.quantities.kronecker.factors import FactorReducer
from camber.quantities.kronecker.sites import Site
from camber.quantities.reducer import Column, Reducer
from camber.runtime import ranks
from camber.runtime.micro_batch import MicroBatch
from camber.runtime.ranks import Counts
from camber.runtime.shards.dealt import DealtKronecker
from camber.runtime.shards.weights import Shards

_LIKE_PARAMETERS = (
    *(q.Gradient, q.ClippedGradient, q.SecondMoment, q.Variance),
    *(q.DiagGGN, q.DiagHessian),
)
_BY_SAMPLE = q.SampleLosses, q.SampleGradients, q.SampleSquaredNorms, q.SampleGram, q.SqrtGGN


def require_support(quantities: Sequence[q.Quantity]) -> None:
    for quantity in quantities:
        if type(quantity) not in (
            q.Loss,
            q.GradientNoiseScale,
            *_LIKE_PARAMETERS,
            *_BY_SAMPLE,
            *REDUCERS,
        ):
            raise CamberError(f"{type(quantity).__name__} does not support a sharded model.")


def published(result: Any, quantity: q.Quantity, job: Job) -> Any:
    """A reducer gives this rank's shards, or the blocks that this rank owns."""
    shards = job.shards
    assert shards is not None
    if type(quantity) in REDUCERS:
        return DealtKronecker(result, shards.layout, shards.owners, job.like)
    is_summed = type(quantity) in _LIKE_PARAMETERS and not getattr(quantity, "per_sample", False)
    return shards.layout.as_parameters(result) if is_summed else result


class DealtFactorReducer(FactorReducer):
    """Sends each layer's sums to the rank that owns its factors, as soon as they are made."""

    def __init__(self, quantity: Any, job: Job) -> None:
        super().__init__(quantity, job)
        assert job.shards is not None
        self._shards: Shards = job.shards

    def _sites(self, gradients: Gradients) -> dict[Site, list[Factored]]:
        """A bias in another module than its weight, as a tied head's is, gets its own factor."""
        owners, found = self._shards.owners, {}
        for site, uses in super()._sites(gradients).items():
            is_apart = site.weight is not None and owners[site.weight.name] != owners[site.name]
            if is_apart and self.quantity.bias == "joint":
                raise CamberError(
                    f'For a sharded model, bias="joint" needs {site.name} in the module of its '
                    'weight. Use bias="separate".'
                )
            found[site._replace(weight=None) if is_apart else site] = uses
        return found

    def _hand_over(self) -> None:
        for key, total in self.sums.items():
            name = key[1].name if isinstance(key[1], Site) else key[1]
            self._shards.exchange.send(self.account, key, total, self._shards.owners[name])
        self.reset()

    def update(self, micro_batch: MicroBatch, gradients: Gradients, column: Column) -> None:
        super().update(micro_batch, gradients, column)
        self._hand_over()

    def _add_inputs(self, site: Site, micro_batch: MicroBatch) -> None:
        super()._add_inputs(site, micro_batch)
        self._hand_over()

    def _conflicts(self) -> set[str]:
        return set().union(*ranks.gather(self._shards.group, super()._conflicts()))

    def _own_job(self) -> Job:
        rank = ranks.rank(self._shards.group)
        own = {n: p for n, p in self.job.parameters.items() if self._shards.owners[n] == rank}
        layout = Layout({name: parameter.shape for name, parameter in own.items()})
        return replace(self.job, parameters=own, layout=layout)

    def finalize(self, counts: Counts) -> Any:
        if not (job := self._own_job()).parameters:
            return None
        return assemble(self.sums, self._moments, job, self.quantity, self.scale(counts))


class DealtEigenvalueReducer(EigenvalueReducer, DealtFactorReducer):
    """Each rank decomposes its own factors. The others fetch a layer's bases as they reach it."""

    def _decompose(self, counts: Counts) -> None:
        def decompose() -> None:
            if self._own_job().parameters:
                EigenvalueReducer._decompose(self, counts)

        ranks.together(self._shards.group, decompose)
        self.reset()
        self._offering = ExitStack()
        offer = self._shards.exchange.offering(super()._blocks_of)
        self._offer = self._offering.enter_context(offer)

    def _blocks_of(self, name: str) -> list[tuple[KroneckerBlock, list[Site]]]:
        return self._shards.exchange.fetch(self._offer, name, self._shards.owners[name])

    def finalize(self, counts: Counts) -> Any:
        self._offering.close()
        return self._factors and super().finalize(counts)


REDUCERS: dict[type[q.Quantity], type[Reducer]] = {
    q.KFAC: DealtFactorReducer,
    q.KFLR: DealtFactorReducer,
    q.EKFAC: DealtEigenvalueReducer,
}
