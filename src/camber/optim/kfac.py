"""Training with Kronecker-factored curvature."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch.optim.optimizer import ParamsT

from camber.base import quantities
from camber.base.errors import CamberError, require_count
from camber.linalg.kronecker import KroneckerInverse, KroneckerOperator
from camber.optim.momentum import heavy_ball
from camber.optim.optimizer import Optimizer, require_positive, require_range
from camber.optim.running_factors import Stored, as_block, averaged
from camber.optim.step import Step, Tensors, inner


class _Inverse(NamedTuple):
    blocks: list[Stored]
    settings: tuple
    operator: KroneckerInverse


class KFAC(Optimizer):
    """Steps along Δ = (K + damping · I)⁻¹g, with K Kronecker-factored (Martens and Grosse 2015).

    Args:
        params: Parameters or groups of them.
        lr: The learning rate.
        damping: Added to the diagonal of K. A joint block takes that of its weight.
        momentum: As in `torch.optim.SGD`, on the constrained Δ.
        norm_constraint: Scale Δ down until Σ lr² · ⟨g, Δ⟩, the step's squared length in the damped
            curvature, is at most this (Ba, Grosse and Martens 2017). `None` turns it off.
        decay: Of the factors' moving average. The first 1 / (1 − decay) batches weigh equally.
        factor_interval: Collect factors every so many steps.
        inverse_interval: Invert their averages every so many steps.
        factored_damping: Damp the two factors, as Martens and Grosse do. `False` damps their
            product exactly, which takes eigendecompositions.
        samples: Monte-Carlo samples per data point. `None` is exact, as `camber.KFLR` is.
        sharing: As in `camber.KFAC`.
        bias: The same.
        max_factor: The same.
        weight_decay: λ adds λθ to the gradient and λ to the damping.
    """

    _inverse: _Inverse | None = None  # A cache, which can be rebuilt from the state.

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.003,
        damping: float = 0.01,
        *,
        momentum: float = 0.9,
        norm_constraint: float | None = 1e-3,
        decay: float = 0.95,
        factor_interval: int = 5,
        inverse_interval: int = 10,
        factored_damping: bool = True,
        samples: int | None = 1,
        sharing: Literal["expand", "reduce"] = "expand",
        bias: Literal["separate", "joint"] = "joint",
        max_factor: int = 8192,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr, "damping": damping, "momentum": momentum, "norm_constraint": norm_constraint,
            "decay": decay, "factor_interval": factor_interval,
            "inverse_interval": inverse_interval, "factored_damping": factored_damping,
            "samples": samples, "sharing": sharing, "bias": bias, "max_factor": max_factor,
            "weight_decay": weight_decay,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        require_positive("norm_constraint", options["norm_constraint"], optional=True)
        require_range("decay", options["decay"], below=1)
        require_count("factor_interval", options["factor_interval"])
        require_count("inverse_interval", options["inverse_interval"])
        _quantity(options)  # Its constructor checks its own options.

    def _update(self, step: Step) -> Tensors:
        gradient = _gradient_and_factors(step)
        direction = self._damped_inverse(step) @ gradient
        scale = _constrained_scale(step, gradient, direction)
        return {
            name: slot.options["lr"] * heavy_ball(slot, scale * direction[name])
            for name, slot in step.slots.items()
        }

    def _damped_inverse(self, step: Step) -> KroneckerInverse:
        blocks, factored = step.shared["inverted_blocks"], step.options["factored_damping"]
        shifts = {
            name: float(slot.options["damping"] + slot.options["weight_decay"])
            for name, slot in step.slots.items()
        }
        known, settings = self._inverse, (shifts, factored)
        if known is None or known.blocks is not blocks or known.settings != settings:
            K = KroneckerOperator(step.objective.layout, map(as_block, blocks))
            maps = [part.inverse(shifts[part.run.name], factored) for part in K.parts]
            known = self._inverse = _Inverse(blocks, settings, KroneckerInverse(K, maps))
        return known.operator


def _quantity(options: Mapping[str, Any]) -> quantities.Quantity:
    form = {name: options[name] for name in ("sharing", "bias", "max_factor")}
    samples = options["samples"]
    return quantities.KFLR(**form) if samples is None else quantities.KFAC(samples, **form)


def _gradient_and_factors(step: Step) -> Tensors:
    """The gradient. When due, it also updates the running factors and the copy to invert."""
    options, shared, names = step.options, step.shared, list(step.slots)
    if step.index % options["factor_interval"] and shared["names"] == names:
        (gradient,) = step.evaluate()
    else:
        gradient, K = step.evaluate(_quantity(options))
        shared["blocks"] = averaged(shared.get("blocks", []), K, options["decay"])
        shared["names"] = names
        if _forms(shared["blocks"]) != _forms(shared.get("inverted_blocks", [])):
            shared["inverted_blocks"] = shared["blocks"]
    if step.index % options["inverse_interval"] == 0:
        shared["inverted_blocks"] = shared["blocks"]
    return gradient


def _forms(blocks: list[Stored]) -> set[tuple]:
    return {(as_block(stored).form, stored["factors"][0].dtype) for stored in blocks}


def _constrained_scale(step: Step, gradient: Tensors, direction: Tensors) -> float:
    """The factor on the direction that keeps the step within `norm_constraint`."""
    limit = step.options["norm_constraint"]
    if limit is None:
        return 1.0
    steps = {name: slot.options["lr"] ** 2 * direction[name] for name, slot in step.slots.items()}
    length = abs(inner(gradient, steps))
    if not math.isfinite(length):
        raise CamberError(
            "The step's length is not finite, so it was not taken. Raise `damping`, or lower `lr`."
        )
    return math.sqrt(limit / length) if length > limit else 1.0
