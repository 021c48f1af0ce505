"""Kronecker factors: `[B, A]` for a weight, the output side first, and `[B]` for a bias.

A convolution sums over its positions in both factors, as in BackPACK. Any other weight that
positions share gets the factors of `sharing="expand"`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from camber.base import quantities
from camber.base.errors import CamberError, InvalidArgument, require_choice, warn
from camber.compat.backpack.backward_pass import BackwardPass
from camber.compat.backpack.differentiable import ggn_roots, reproduces
from camber.compat.backpack.extensions.backprop_extension import (
    BackpropExtension,
    Conclusion,
    reduced,
)
from camber.compat.backpack.extensions.chain import chain_of
from camber.compat.backpack.extensions.secondorder.hbp.hbp_options import (
    ExpectationApproximation,
    LossHessianStrategy,
)
from camber.hbp.chain import Stage
from camber.hbp.factors import patches
from camber.hbp.kfra import KfraRules
from camber.hbp.recursion import Message
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.layout import Layout
from camber.per_sample.inputs import ALL
from camber.quantities.kronecker.factors import FactorReducer
from camber.quantities.kronecker.sites import find_sites

_RESIDUALS = {"hessian": "exact", "ggn": "zero", "pch-abs": "abs", "pch-clip": "clip"}
_MEAN_OF_PRODUCTS, _PRODUCT_OF_MEANS = ExpectationApproximation.CHOICES
_ALWAYS_DENSE = sys.maxsize
_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class HBP(BackpropExtension):
    """Kronecker factors by Hessian backpropagation (Dangel, Harmeling and Hennig 2020).

    Args:
        curv_type: `"ggn"`, `"hessian"`, `"pch-abs"` or `"pch-clip"`.
        loss_hessian_strategy: `"sum"` over the batch, an `"exact"` root, or one by `"sampling"`.
        backprop_strategy: `"average"` goes with `"sum"`, and `"sqrt"` with a root of the GGN.
        ea_strategy: `"E[J^T E(H) J]"` makes A the mean of the inputs' outer products, and
            `"E(J^T) E(H) E(J)"` the outer product of their mean.
        savefield: The attribute.
    """

    def __init__(
        self,
        curv_type: str,
        loss_hessian_strategy: str,
        backprop_strategy: str,
        ea_strategy: str,
        savefield: str = "hbp",
        *,
        mc_samples: int = 1,
    ) -> None:
        require_choice("curv_type", curv_type, _RESIDUALS)
        require_choice("loss_hessian_strategy", loss_hessian_strategy, LossHessianStrategy.CHOICES)
        matching = "average" if loss_hessian_strategy == "sum" else "sqrt"
        require_choice(
            f"With {loss_hessian_strategy!r}, backprop_strategy", backprop_strategy, [matching]
        )
        require_choice("ea_strategy", ea_strategy, (_MEAN_OF_PRODUCTS, _PRODUCT_OF_MEANS))
        if backprop_strategy == "sqrt" and curv_type != "ggn":
            raise InvalidArgument(
                f"A square root carries the GGN alone, and not the rest of curv_type={curv_type!r}."
                ' Use the strategies "sum" and "average".'
            )
        draws = mc_samples if loss_hessian_strategy == "sampling" else None
        super().__init__(savefield, mc_samples=draws)
        self.curv_type, self.loss_hessian_strategy = curv_type, loss_hessian_strategy
        self.backprop_strategy, self.ea_strategy = backprop_strategy, ea_strategy

    def start(self, found: BackwardPass) -> Conclusion:
        found.require_separate_samples(type(self).__name__)
        operators: list[Callable[[], Any]]
        if self.backprop_strategy == "average":
            operators = [lambda: _averaged(found, _RESIDUALS[self.curv_type])]
        else:
            operators = [reduced(found, r) for r in _reducers(found, self._mc_samples)]

        def conclude() -> dict[str, Any]:
            factors = {
                name: _as_list(block, found.parameters[name], found)
                for operator in operators
                for name, block in operator().blocks.items()
            }
            if self.ea_strategy == _PRODUCT_OF_MEANS:
                _average_inputs(factors, found)
            return factors

        return conclude

    def formulas(self, found: BackwardPass, results: dict[str, Any]) -> dict[str, Any]:
        if self.backprop_strategy == "average" or self.ea_strategy == _PRODUCT_OF_MEANS:
            raise CamberError("camber builds no graph of batch averages. Use KFLR or KFAC.")
        formulas: dict[str, Any] = _factors_with_graph(found, self._mc_samples, results)
        for name, factors in formulas.items():
            pairs = zip(factors, results[name], strict=False)
            if len(factors) != len(results[name]) or not all(reproduces(*p, found) for p in pairs):
                formulas[name] = f"{name} is not the weight or the bias of one plain linear map."
        return formulas


class KFAC(HBP):
    """`kfac`: factors of the GGN from `mc_samples` draws for each sample."""

    def __init__(self, mc_samples: int = 1) -> None:
        super().__init__(
            "ggn", "sampling", "sqrt", _MEAN_OF_PRODUCTS, "kfac", mc_samples=mc_samples
        )


class KFLR(HBP):
    """`kflr`: factors of the GGN from the exact Hessian of the loss."""

    def __init__(self) -> None:
        super().__init__("ggn", "exact", "sqrt", _MEAN_OF_PRODUCTS, "kflr")


class KFRA(HBP):
    """`kfra`: factors of the GGN from a batch-averaged recursion through a chain of modules."""

    def __init__(self) -> None:
        super().__init__("ggn", "sum", "average", _MEAN_OF_PRODUCTS, "kfra")


def _convolved(found: BackwardPass) -> set[int]:
    """The ids of the convolutions' parameters."""
    convolutions = [
        visit.module for visit in found.visits if isinstance(visit.module, _CONVOLUTIONS)
    ]
    return {id(parameter) for module in convolutions for parameter in module.parameters()}


def _reducers(found: BackwardPass, draws: int | None) -> list[FactorReducer]:
    quantity: Any = quantities.KFLR() if draws is None else quantities.KFAC(draws)
    quantity = replace(quantity, max_factor=_ALWAYS_DENSE)
    convolved = _convolved(found)
    groups: dict[str, dict[str, Tensor]] = {}
    for name, parameter in found.parameters.items():
        sharing = "backpack" if id(parameter) in convolved else "expand"
        groups.setdefault(sharing, {})[name] = parameter
    return [
        FactorReducer(
            quantity,
            replace(
                found.job, parameters=chosen, layout=Layout({n: p.shape for n, p in chosen.items()})
            ),
            sharing,
        )
        for sharing, chosen in groups.items()
    ]


def _factors_with_graph(
    found: BackwardPass, draws: int | None, results: dict[str, list[Tensor]]
) -> dict[str, list[Tensor]]:
    """The factors of each parameter that is one linear map's, and the dense block of any other."""
    convolved, outputs, sites = _convolved(found), dict[str, Any](), {}
    pooled = {name for name, leaf in found.parameters.items() if id(leaf) in convolved}
    for _, roots in ggn_roots(found, draws):
        sites = {site.name: (site, uses) for site, uses in find_sites(roots).items()}
        for name, root in roots.items():
            if name in sites:
                rows = torch.cat([use.cotangents for use in sites[name][1]], 1)  # (N, T, G, O)
                rows = (rows.sum(1) if name in pooled else rows).flatten(0, -2)
            else:
                rows = root.materialize(ALL).reshape(found.samples, -1)
            outputs[name] = outputs.get(name, 0) + rows.T @ rows
    factors = {name: [output] for name, output in outputs.items()}
    for name, (site, uses) in sites.items():
        if site.role == "table":  # Its A counts the lookups, and so is constant.
            factors[name].append(results[name][0])
        elif site.role == "map":
            rows = torch.cat([use.inputs[ALL] for use in uses], 1).flatten(0, -2)
            rows = site.in_parameter_order(rows)
            factors[name].append(rows.T @ rows / (found.samples if name in pooled else len(rows)))
        if site.arrangement() is not None and found.parameters[name].ndim == 2:
            factors[name].reverse()
    return factors


@dataclass(frozen=True)
class _Rules(KfraRules):
    def parameters(self, stage: Stage, message: Message, residual: str) -> dict[str, Any]:
        rules = replace(self, backpack_convention=isinstance(stage.layer, _CONVOLUTIONS))
        return KfraRules.parameters(rules, stage, message, residual)


def _averaged(found: BackwardPass, residual: str) -> KroneckerOperator:
    rules = _Rules(found.samples, quantity=quantities.KFRA(max_factor=_ALWAYS_DENSE))
    with found.differentiating_twice(only_in_cotangent=residual == "zero"):
        stages, end, message = chain_of(found, residual)
        hessian = rules.summed(message.hessian, end, "the loss")
        factors = rules.factors(stages, hessian, message.gradient, residual)
    layout = Layout({name: p.shape for name, p in found.parameters.items() if name in factors})
    return KroneckerOperator(layout, [factors[name].block() for name in layout.shapes])


def _as_list(block: KroneckerOperator, parameter: Tensor, found: BackwardPass) -> list[Tensor]:
    """Fresh, dense factors. A block that is no single product is a list of one matrix."""
    part = block.parts[0]
    groups, rows, columns = part.shape

    def require_fit(entries: int) -> None:
        what = f"A dense Kronecker factor of {part.run.name}"
        found.job.require_fit(what, entries, "Freeze that parameter, or use camber.KFAC.")

    is_swapped = part.arrangement is not None and parameter.ndim == 2
    is_permuted = part.arrangement is not None and not is_swapped
    is_transposed_convolution = is_permuted and id(parameter) in _convolved(found)
    if len(block.parts) > 1 or groups > 1 or (is_permuted and not is_transposed_convolution):
        require_fit(parameter.numel() ** 2)
        return [block.to_dense()]
    if is_transposed_convolution:
        warn(
            f"The factors of {part.run.name} describe this weight with its first two axes "
            "swapped, as it belongs to a transposed convolution."
        )
    require_fit(rows**2 + columns**2)
    sides = [side.array[0] for side in part.sides]
    factors = [side.clone() if side.ndim == 2 else side.diag_embed() for side in sides]
    return factors[::-1] if is_swapped else factors


def _average_inputs(factors: dict[str, list[Tensor]], found: BackwardPass) -> None:
    for name, sides in factors.items():
        if len(sides) == 1:
            continue
        weight = found.parameters[name]
        uses = [
            v
            for v in found.visits
            if dict(v.module.named_parameters(recurse=False)).get("weight") is weight
        ]
        if len(uses) != 1 or uses[0].input is None or isinstance(uses[0].module, nn.Embedding):
            raise CamberError(
                f"{name} is not the weight of a linear layer or a convolution that is called once, "
                f"so it has no mean input. Use ea_strategy={_MEAN_OF_PRODUCTS!r}."
            )
        layer, inputs = uses[0].module, uses[0].input.to(sides[1])
        rows = patches(layer, inputs.unflatten(0, (found.samples, -1)).mean(0))[:, 0]
        sides[1] = rows.T @ rows / (1 if isinstance(layer, _CONVOLUTIONS) else len(rows))
