"""Batch-averaged Hessians: dense (F, F) matrices over the F features of one sample.

N is the number of samples, and Kₙ is the Jacobian of a stage's output in its input for sample n.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camber.autograd.tensors import identical
from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.hbp.chain import Stage
from camber.hbp.derivatives import Derivative, Port, Product
from camber.hbp.factors import Factors, input_factor, output_factor
from camber.hbp.recursion import Message, carried
from camber.linalg.kronecker.block import Run
from camber.tracing.codes import separating_subsets

_WORKING_COPIES = 3


@dataclass(frozen=True)
class Averaged:
    """The rules that pass on one Hessian H for the whole batch, in place of one for each sample.

    Attributes:
        samples: N.
        average_input: `"outer"` for meanₙ KₙᵀHKₙ, or `"mean"` for K̄ᵀHK̄ with K̄ = meanₙ Kₙ.
        average_params: The same choice for the Jacobians in the parameters.
        alternative: The advice that an error message ends with.
    """

    samples: int
    average_input: str = "outer"
    average_params: str = "outer"
    alternative: str = "Use the exact mode, with average_input=None and average_params=None."

    def features(self, port: Port, label: str) -> int:
        """F. It raises if an (F, F) matrix does not fit in memory."""
        if port.size % self.samples:
            raise self._mixed(label)
        count = port.size // self.samples
        self._require_fit(f"The {count:,} × {count:,} Hessian at {label}", count**2, port)
        return count

    def _require_fit(self, what: str, entries: int, port: Port) -> None:
        size = _WORKING_COPIES * entries * port.wide.itemsize
        require_fit(what, size, self.alternative, device=port.device)

    def _mixed(self, label: str) -> CamberError:
        return CamberError(
            f"A batch average needs separate samples along axis 0, and {label} mixes or moves "
            f"them (as BatchNorm does in training mode). {self.alternative}"
        )

    def _rows(self, flat: Tensor) -> Tensor:
        """(N · F,) as (N, F)."""
        return flat.view(self.samples, -1)

    def _require_separate(self, product: Product, domain: Port, label: str) -> None:
        """Each sample's rows of the product must depend on that sample's rows alone."""
        owners = torch.arange(self.samples, device=domain.device)[:, None]
        if not _stays_in_groups(product, self._rows(domain.random()), owners, owners):
            raise self._mixed(label)

    def summed(self, product: Product, port: Port, label: str) -> Tensor:
        """(F, F): the sum of the samples' blocks of a symmetric (N · F, N · F) matrix."""
        count = self.features(port, label)
        if port.is_diagonal(product):
            return self._rows(product(port.full(1))).sum(0).diag()
        self._require_separate(product, port, label)
        units = torch.eye(count, dtype=port.wide, device=port.device)
        matrix = torch.stack([self._rows(product(e.repeat(self.samples))).sum(0) for e in units])
        return (matrix + matrix.T) / 2

    def input(self, stage: Stage, message: Message, residual: str) -> Tensor:
        """(F, F): the Hessian in the stage's input."""
        derivative = stage.in_input
        count = self.features(derivative.source, stage.label)
        if message.hessian is None:
            result = derivative.source.full(0).new_zeros(count, count)
        else:
            result = self._sandwich(stage, message.hessian.to(stage.output.wide))
        term = derivative.residual(message.gradient, residual, self.samples)
        if term is not None and term.diagonal is not None:
            result.diagonal().add_(term.diagonal)
        elif term is not None:
            result += self.summed(term.product, derivative.source, stage.label)
        return result

    def is_plain_linear(self, stage: Stage) -> bool:
        """Whether the stage is an `nn.Linear` that sees one row of each sample."""
        if not isinstance(stage.layer, nn.Linear):
            return False
        return stage.output.size == self.samples * len(stage.layer.weight)

    def _sandwich(self, stage: Stage, hessian: Tensor) -> Tensor:
        """The averaged KᵀHK, in the cheapest way that the structure of the Kₙ allows."""
        derivative, output = stage.in_input, stage.output
        if self.is_plain_linear(stage):
            # The weight is read from the graph, as the forward pass may have written to it.
            units = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
            weight = self._times_shared_jacobian(derivative, units).to(hessian)
            return weight.T @ (hessian @ weight)
        is_square = derivative.source.size == output.size
        if derivative.is_elementwise or (is_square and output.is_diagonal(derivative.vjp)):
            rows = averaged_rows(self._rows(derivative.vjp(output.full(1))), self.average_input)
            return (rows.T @ rows).mul_(hessian)
        self._require_separate(derivative.vjp, output, derivative.label)
        if stage.is_layer_over(self.samples) or self._has_shared_jacobian(derivative):
            half = self._times_shared_jacobian(derivative, hessian)
            return self._times_shared_jacobian(derivative, half.T)
        if (selection := self._selection(derivative)) is not None:
            features = derivative.source.size // self.samples
            return self._through_selection(*selection, features, hessian)
        return self._through_jacobians(derivative, hessian)

    def _has_shared_jacobian(self, derivative: Derivative) -> bool:
        """Whether all Kₙ are equal: the same random cotangent then gives the same bits."""
        probe = self._rows(derivative.output.random())[0]
        responses = self._rows(derivative.vjp(probe.repeat(self.samples)))
        return identical(responses, responses[:1].expand_as(responses))

    def _times_shared_jacobian(self, derivative: Derivative, matrix: Tensor) -> Tensor:
        """M K, where all Kₙ equal K. Each backward pass takes N rows of M as its cotangent."""
        result = matrix.new_empty(len(matrix), derivative.source.size // self.samples)
        for rows, target in zip(
            matrix.split(self.samples), result.split(self.samples), strict=True
        ):
            padded = nn.functional.pad(rows, (0, 0, 0, self.samples - len(rows)))
            target.copy_(self._rows(derivative.vjp(padded))[: len(rows)])
        return result

    def _selection(self, derivative: Derivative) -> tuple[Tensor, Tensor] | None:
        """Recognises Jacobians with at most one nonzero entry in each row, as in max pooling.

        Returns:
            The (N, outputs) columns of those entries and their values, or else `None`.
        """
        source = derivative.source
        features = torch.arange(source.size // self.samples, device=source.device)
        values = self._rows(derivative.jvp(source.full(1)))
        # In such a row, the product with (0, 1, 2, …) is the entry times its column.
        columns = self._rows(derivative.jvp(features.repeat(self.samples))) / values
        columns = columns.nan_to_num(0, 0, 0).round().clamp(0, len(features) - 1).long()
        probe = self._rows(source.random())
        is_selection = _stays_in_groups(derivative.jvp, probe, features, columns)
        return (columns, values) if is_selection else None

    def _through_selection(
        self, columns: Tensor, values: Tensor, features: int, hessian: Tensor
    ) -> Tensor:
        if self.average_input == "mean":
            mean = hessian.new_zeros(len(hessian), features)
            mean.scatter_add_(1, columns.T, values.T / self.samples)
            return mean.T @ (hessian @ mean)
        result = hessian.new_zeros(features * features)
        for chosen, entries in zip(columns, values, strict=True):
            pairs = chosen[:, None] * features + chosen
            result.scatter_add_(0, pairs.flatten(), entries.outer(entries).mul_(hessian).flatten())
        return result.view(features, features).div_(self.samples)

    def _through_jacobians(self, derivative: Derivative, hessian: Tensor) -> Tensor:
        """The general case, which builds every Kₙ with one backward pass for each output."""
        source = derivative.source
        if self.average_input == "outer":
            what = f"The Jacobian of {derivative.label} for each sample"
            self._require_fit(what, len(hessian) * source.size, source)
        units = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
        rows = (self._rows(derivative.vjp(unit.repeat(self.samples))) for unit in units)
        jacobians = torch.stack([averaged_rows(row, self.average_input) for row in rows])
        products = (hessian @ jacobians.flatten(1)).view_as(jacobians)
        return jacobians.flatten(0, 1).T @ products.flatten(0, 1)

    def parameters(self, stage: Stage, message: Message, residual: str) -> dict[str, Any]:
        """The block of each parameter, as Kronecker factors or as a product."""
        return {name: self._parameter(stage, name, message, residual) for name in stage.params}

    def _parameter(
        self, stage: Stage, name: str, message: Message, residual: str
    ) -> Factors | Product:
        parameter, hessian = stage.params[name], message.hessian
        run = Run(name, 0, parameter.numel())
        if hessian is not None and self.is_plain_linear(stage):
            if parameter is not stage.layer.weight:
                return Factors(run, hessian[None])
            self._require_fit(f"The input factor of {name}", parameter.shape[1] ** 2, stage.output)
            sharing = "batch" if self.average_params == "mean" else "expand"
            return Factors(run, hessian[None], input_factor(stage, self.samples, sharing))
        is_bias = stage.is_layer_over(self.samples) and parameter is not stage.layer.weight
        if hessian is not None and is_bias:
            return Factors(run, output_factor(stage, hessian, groups=1, pooled=True))
        return self.matrix_free(stage, name, message, residual)

    def matrix_free(self, stage: Stage, name: str, message: Message, residual: str) -> Product:
        """The product with a parameter's block: meanₙ JₙᵀHJₙ or J̄ᵀHJ̄, plus its residual."""
        hessian, samples = message.hessian, self.samples

        def for_each_sample(tangent: Tensor) -> Tensor:
            rows = self._rows(tangent).to(hessian)
            rows = rows.mean(0, keepdim=True) if self.average_params == "mean" else rows
            return (rows @ hessian / samples).expand(samples, -1)

        middle = None if hessian is None else for_each_sample
        return carried(stage.in_parameter(name), middle, message.gradient, residual)


def averaged_rows(rows: Tensor, average: str) -> Tensor:
    """An R whose RᵀR is the mean of the rows' outer products, or the outer product of the mean."""
    return rows.mean(0, keepdim=True) if average == "mean" else rows / len(rows) ** 0.5


def _stays_in_groups(product: Product, probe: Tensor, sources: Tensor, targets: Tensor) -> bool:
    """Whether each entry of a product depends only on the argument's entries in its own group.

    The probe is set to zero outside some groups. The product must then be exactly zero there too.

    Args:
        probe: (N, F) noise.
        sources: The group of each entry of the argument, as integers that broadcast to (N, F).
        targets: Likewise for the product.
    """
    for inside in separating_subsets(int(sources.max()) + 1).to(probe.device):
        response = product((probe * inside[sources]).flatten()).view(len(probe), -1)
        if response.masked_fill(inside[targets], 0).any():
            return False
    return True
