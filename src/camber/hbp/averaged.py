"""Batch-averaged Hessians: dense F × F matrices over the F features of one sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camber.base.errors import CamberError
from camber.base.memory import require_fit
from camber.hbp.chain import Stage
from camber.hbp.derivatives import Derivative, Port, Product
from camber.hbp.factors import Factors, output_factor
from camber.hbp.recursion import Message, carried
from camber.linalg.kronecker.block import Run

_WORKING_COPIES = 3


@dataclass(frozen=True)
class Averaged:
    """The rules that replace each sample's Hessian by the batch's.

    Attributes:
        samples: N.
        average_input: `"outer"` for meanₙ KₙᵀHKₙ, `"mean"` for K̄ᵀHK̄.
        average_params: The same for the Jacobians in the parameters.
        alternative: What a refusal advises.
    """

    samples: int
    average_input: str = "outer"
    average_params: str = "outer"
    alternative: str = "Use the exact mode, with average_input=None and average_params=None."

    def features(self, port: Port, label: str) -> int:
        """F, where the dense matrix fits."""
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
        return flat.view(self.samples, -1)

    def _require_separate(self, product: Product, domain: Port, label: str) -> None:
        """Scaling a sample's share of the argument must scale just its share of the product."""
        probe, scales = domain.random(), domain.random(self.samples, seed=1)[:, None]
        scaled = product((self._rows(probe) * scales).flatten())
        if not domain.agree(self._rows(product(probe)) * scales, self._rows(scaled)):
            raise self._mixed(label)

    def summed(self, product: Product, port: Port, label: str) -> Tensor:
        """The sum of the samples' blocks of a symmetric matrix over the flattened batch."""
        count = self.features(port, label)
        probe, row_sums = port.random(), product(port.full(1))
        if port.agree(product(probe), row_sums * probe):
            return self._rows(row_sums).sum(0).diag()
        self._require_separate(product, port, label)
        units = torch.eye(count, dtype=port.wide, device=port.device)
        matrix = torch.stack([self._rows(product(e.repeat(self.samples))).sum(0) for e in units])
        return (matrix + matrix.T) / 2

    def input(self, stage: Stage, message: Message, residual: str) -> Tensor:
        derivative, hessian = stage.in_input, message.hessian
        count = self.features(derivative.source, stage.label)
        if hessian is None:
            result = derivative.source.full(0).new_zeros(count, count)
        elif self.is_plain_linear(stage):
            weight = stage.layer.weight.detach().to(hessian)
            result = weight.T @ (hessian @ weight)
        else:
            result = self._through(derivative, hessian.to(derivative.output.wide))
        term = derivative.residual(message.gradient, residual, self.samples)
        if term is not None and term.diagonal is not None:
            result.diagonal().add_(term.diagonal)
        elif term is not None:
            result += self.summed(term.product, derivative.source, stage.label)
        return result

    def is_plain_linear(self, stage: Stage) -> bool:
        """Whether the stage is a linear layer that sees one row of each sample."""
        if not isinstance(stage.layer, nn.Linear):
            return False
        return stage.output.size == self.samples * len(stage.layer.weight)

    def _through(self, derivative: Derivative, hessian: Tensor) -> Tensor:
        """The averaged KᵀHK, in the cheapest way that experiments on the Kₙ allow."""
        source, output = derivative.source, derivative.output
        probe = output.random()
        if source.size == output.size:
            slopes = derivative.pull(output.full(1))
            if output.agree(derivative.pull(probe), slopes * probe):
                rows = averaged_rows(self._rows(slopes), self.average_input)
                return (rows.T @ rows).mul_(hessian)
        self._require_separate(derivative.pull, output, derivative.label)
        responses = self._rows(derivative.pull(self._rows(probe)[0].repeat(self.samples)))
        if output.agree(responses, responses[:1]):
            return self._pull_rows(derivative, self._pull_rows(derivative, hessian).T)
        selection = self._selection(derivative)
        if selection is not None:
            return self._through_selection(*selection, responses.shape[1], hessian)
        return self._through_jacobians(derivative, hessian)

    def _pull_rows(self, derivative: Derivative, matrix: Tensor) -> Tensor:
        """M K for a K that all samples share, so that one backward pass takes N rows of M."""
        result = matrix.new_empty(len(matrix), derivative.source.size // self.samples)
        for rows, target in zip(
            matrix.split(self.samples), result.split(self.samples), strict=True
        ):
            padded = nn.functional.pad(rows, (0, 0, 0, self.samples - len(rows)))
            target.copy_(self._rows(derivative.pull(padded))[: len(rows)])
        return result

    def _selection(self, derivative: Derivative) -> tuple[Tensor, Tensor] | None:
        """If each output depends on one input, as in max pooling: that input, and the slope."""
        source = derivative.source
        count = source.size // self.samples
        slopes = self._rows(derivative.push(source.full(1)))
        places = torch.arange(count, dtype=source.wide, device=source.device).repeat(self.samples)
        chosen = (self._rows(derivative.push(places)) / slopes).nan_to_num(0, 0, 0)
        chosen = chosen.round().clamp(0, count - 1).long()
        probe = source.random()
        expected = slopes * self._rows(probe).gather(1, chosen)
        is_selection = source.agree(self._rows(derivative.push(probe)), expected)
        return (chosen, slopes) if is_selection else None

    def _through_selection(
        self, chosen: Tensor, slopes: Tensor, count: int, hessian: Tensor
    ) -> Tensor:
        if self.average_input == "mean":
            mean = hessian.new_zeros(len(hessian), count)
            mean.scatter_add_(1, chosen.T, slopes.T / self.samples)
            return mean.T @ (hessian @ mean)
        result = hessian.new_zeros(count * count)
        for places, slope in zip(chosen, slopes, strict=True):
            pairs = places[:, None] * count + places
            result.scatter_add_(0, pairs.flatten(), slope.outer(slope).mul_(hessian).flatten())
        return result.view(count, count).div_(self.samples)

    def _through_jacobians(self, derivative: Derivative, hessian: Tensor) -> Tensor:
        source = derivative.source
        if self.average_input == "outer":
            what = f"The Jacobian of {derivative.label} for each sample"
            self._require_fit(what, len(hessian) * source.size, source)
        units = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
        rows = (self._rows(derivative.pull(unit.repeat(self.samples))) for unit in units)
        jacobians = torch.stack([averaged_rows(row, self.average_input) for row in rows])
        products = (hessian @ jacobians.flatten(1)).view_as(jacobians)
        return jacobians.flatten(0, 1).T @ products.flatten(0, 1)

    def parameters(self, stage: Stage, message: Message, residual: str) -> dict[str, Any]:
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
            inputs = stage.layer_input.reshape(self.samples, -1).to(hessian)
            root = averaged_rows(inputs, self.average_params)[None]
            return Factors(run, hessian[None], root.mT @ root, self.samples, root)
        is_bias = stage.layer is not None and parameter is not stage.layer.weight
        if hessian is not None and is_bias and stage.output.shape[0] % self.samples == 0:
            return Factors(run, output_factor(stage, hessian, groups=1, pooled=True))
        return self.matrix_free(stage, name, message, residual)

    def matrix_free(self, stage: Stage, name: str, message: Message, residual: str) -> Product:
        """The product with a parameter's block, meanₙ JₙᵀHJₙ or J̄ᵀHJ̄ plus its residual."""
        hessian, samples = message.hessian, self.samples

        def spread(tangent: Tensor) -> Tensor:
            rows = self._rows(tangent).to(hessian)
            rows = rows.mean(0, keepdim=True) if self.average_params == "mean" else rows
            return (rows @ hessian / samples).expand(samples, -1)

        middle = None if hessian is None else spread
        return carried(stage.in_parameter(name), middle, message.gradient, residual)


def averaged_rows(rows: Tensor, average: str) -> Tensor:
    """An R whose RᵀR is the mean of the rows' outer products, or the outer product of the mean."""
    return rows.mean(0, keepdim=True) if average == "mean" else rows / len(rows) ** 0.5
