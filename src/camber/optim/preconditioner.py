"""Curvature between `backward()` and the step of any optimizer."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from camber.base.errors import CamberError, InvalidArgument
from camber.base.float32 import in_full_float32
from camber.base.quantities import EKFAC, KFAC, DiagGGN, DiagHessian, KroneckerQuantity, Quantity
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.layout import Layout
from camber.objective.objective import Objective
from camber.objective.parameters import require_one_device
from camber.objective.sums import ObjectiveSum
from camber.optim.optimizer import moved, require_positive, require_range
from camber.optim.running_factors import as_block, averaged
from camber.optim.step import Tensors, for_step, inner, trained_parameters
from camber.quantities.collection import collect


class Preconditioner:
    """Rewrites each `.grad` g as (C + damping · I)⁻¹g, for any optimizer to step along.

    Args:
        params: The parameters, or the groups that the optimizer has.
        curvature: C: a Kronecker quantity (default: `camber.KFAC()`), `DiagGGN` or `DiagHessian`.
            A diagonal counts by its absolute values.
        damping: A positive number, or a dict with one for each parameter's name.
        decay: Of a moving average over the updates. With 0, each update replaces C.
        factored_damping: Damp the two Kronecker factors in place of their product.
        norm_constraint: Scale the result Δ down until ⟨g, Δ⟩ is at most this. Gradients that a
            `GradScaler` has scaled must then be unscaled first.
    """

    def __init__(
        self,
        params: Iterable[Any],
        curvature: Quantity | None = None,
        damping: float | Mapping[str, float] = 0.01,
        *,
        decay: float = 0.0,
        factored_damping: bool = False,
        norm_constraint: float | None = None,
    ) -> None:
        curvature = KFAC() if curvature is None else curvature
        is_known = isinstance(curvature, KroneckerQuantity | DiagGGN | DiagHessian)
        if not is_known or getattr(curvature, "per_sample", False):
            raise InvalidArgument(
                "curvature must be a Kronecker quantity or a summed diagonal, such as "
                f"camber.KFAC() or camber.DiagGGN(), not {curvature!r}."
            )
        for value in damping.values() if isinstance(damping, Mapping) else [damping]:
            require_positive("damping", value)
        require_range("decay", decay, below=1)
        require_positive("norm_constraint", norm_constraint, optional=True)
        if decay and isinstance(curvature, EKFAC):
            raise InvalidArgument("EKFAC is fitted anew in each update, so it takes no `decay`.")
        self.params = [p for item in params for p in _parameters_in(item)]
        if not self.params:
            raise InvalidArgument("Preconditioner got no parameters. Was the generator used up?")
        self.curvature, self.damping, self.decay = curvature, damping, decay
        self.factored_damping, self.norm_constraint = factored_damping, norm_constraint
        self._state: dict[str, Any] = {"updates": 0}
        self._inverse: tuple[Any, Any] | None = None  # The settings, and the operator for them.

    def update(self, objective: Objective | ObjectiveSum) -> None:
        """Collects C on an objective. It changes neither the model nor any `.grad`."""
        state, named = dict(self._state), trained_parameters(self.params, objective)
        require_one_device(objective.model, named.values(), "Preconditioner")
        # The first update draws as the objective itself does, and each later one anew.
        chosen = for_step(objective, named, state, state["updates"] or None)
        found = collect(chosen, self.curvature)
        places = {id(p): place for place, p in enumerate(self.params)}
        places_by_name = {name: places[id(p)] for name, p in named.items()}
        old = state["curvature"] if state.get("places") == places_by_name else None
        state["updates"], state["places"] = state["updates"] + 1, places_by_name
        state["averaged"] = state["averaged"] + 1 if old else 1
        if isinstance(found, dict):
            decay = min(self.decay, 1 - 1 / state["averaged"])
            old = old or found
            found = {name: x.abs().lerp_(old[name], decay) for name, x in found.items()}
        elif not isinstance(self.curvature, EKFAC):
            found = averaged(old or [], found, self.decay)
        self._state, self._inverse = {**state, "curvature": found}, None

    @in_full_float32
    @torch.no_grad()
    def apply(self) -> None:
        """Rewrites the gradients in place. A parameter without one keeps none."""
        if "curvature" not in self._state:
            raise CamberError("There is no curvature yet. Call update(objective) before apply().")
        named = {name: self.params[place] for name, place in self._state["places"].items()}
        gradient = {
            name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            for name, p in named.items()
        }
        direction, scale = self._solve(gradient), 1.0
        if self.norm_constraint is not None:
            length = inner(direction, gradient)
            scale = (self.norm_constraint / length) ** 0.5 if length > self.norm_constraint else 1.0
        for name, parameter in named.items():
            if parameter.grad is not None:
                result = direction[name] if scale == 1 else scale * direction[name]
                parameter.grad = gradient[name].copy_(result)

    def _solve(self, gradient: Tensors) -> Tensors:
        curvature, damping = self._state["curvature"], self.damping
        if isinstance(damping, Mapping) and (missing := gradient.keys() - damping.keys()):
            raise InvalidArgument(f"damping has no entry for {sorted(missing)}.")
        dampings = {n: damping[n] if isinstance(damping, Mapping) else damping for n in gradient}
        if isinstance(curvature, dict):
            return {name: x / (curvature[name] + dampings[name]) for name, x in gradient.items()}
        settings = dampings, self.factored_damping
        if self._inverse is None or self._inverse[0] != settings:
            if isinstance(curvature, list):
                layout = Layout({name: x.shape for name, x in gradient.items()})
                curvature = KroneckerOperator(layout, map(as_block, curvature))
            self._inverse = settings, curvature.inverse(dampings, factored=self.factored_damping)
        return self._inverse[1] @ gradient

    def state_dict(self) -> dict[str, Any]:
        """The curvature and the count of updates. But for `EKFAC`, they are plain values."""
        # `torch.distributed.checkpoint` takes a tuple for one value, and so loads all of it.
        return {"items": tuple(self._state.items())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores them, for the same parameters in the same order."""
        self._state, self._inverse = moved(dict(state_dict["items"]), self.params[0].device), None


def _parameters_in(item: Any) -> list[Tensor]:
    """Those of a group, of a (name, parameter) pair or of a list; or the parameter itself."""
    if isinstance(item, Tensor):
        return [item]
    if isinstance(item, dict):
        if isinstance(item["params"], Iterator):  # An optimizer may read the group after this.
            item["params"] = list(item["params"])
        return _parameters_in(item["params"])
    return [p for own in item if not isinstance(own, str) for p in _parameters_in(own)]
