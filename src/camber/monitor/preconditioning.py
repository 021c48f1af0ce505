"""The diagonal preconditioners of PyTorch's optimizers, and the sharpness that they can bear."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camber.base.errors import CamberError, InvalidArgument
from camber.linalg.algebra import Derived
from camber.linalg.dense import to_operator
from camber.linalg.operator import Operator

Options = Mapping[str, Any]


class _Rule(NamedTuple):
    """An update θ ← θ − lr · P⁻¹m, where m is the gradient or its momentum.

    Attributes:
        diagonal: (group, state) -> P.
        bound: (group, state) -> the largest lr · λ at which steps on a quadratic stay bounded.
    """

    diagonal: Callable[[Options, Options], Tensor] | None
    bound: Callable[[Options, Options], float]


def _sgd_bound(group: Options, state: Options) -> float:
    beta = group["momentum"]
    if group["nesterov"]:
        return 2 * (1 + beta) / (1 + 2 * beta)
    return 2 * (1 + beta) / (1 - group["dampening"]) if beta else 2.0


def _adam(group: Options, state: Options) -> Tensor:
    squares = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    correction = 1 - float(group["betas"][1]) ** float(state["step"])
    return (_wide(squares) / correction).sqrt() + group["eps"]


def _adam_bound(group: Options, state: Options) -> float:
    beta = float(group["betas"][0])
    return 2 * (1 + beta) / (1 - beta) * (1 - beta ** float(state.get("step", math.inf)))


def _rmsprop(group: Options, state: Options) -> Tensor:
    squares = _wide(state["square_avg"])
    if group["centered"]:
        squares = (squares - _wide(state["grad_avg"]).square()).clamp(min=0)
    return squares.sqrt() + group["eps"]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


_RULES: dict[type, _Rule] = {
    torch.optim.SGD: _Rule(None, _sgd_bound),
    torch.optim.Adam: _Rule(_adam, _adam_bound),
    torch.optim.AdamW: _Rule(_adam, _adam_bound),
    torch.optim.RMSprop: _Rule(_rmsprop, lambda group, state: 2 * (1 + group["momentum"])),
    torch.optim.Adagrad: _Rule(
        lambda group, state: _wide(state["sum"]).sqrt() + group["eps"],
        lambda group, state: 2 * (1 + float(state.get("step", 0)) * group["lr_decay"]),
    ),
}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer within the wrappers of Accelerate and Lightning."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def is_known(optimizer: Any) -> bool:
    """A subclass does not count, as it may take other steps."""
    return type(unwrapped(optimizer)) in _RULES


class Preconditioning:
    """What an optimizer divides gradients by, at this moment."""

    def __init__(self, optimizer: Any) -> None:
        optimizer = unwrapped(optimizer)
        if not is_known(optimizer):
            raise InvalidArgument(
                f"The preconditioner of a {type(optimizer).__name__} is not known. Those of "
                f"torch.optim's {', '.join(kind.__name__ for kind in _RULES)} are."
            )
        self._rule, self._states = _RULES[type(optimizer)], optimizer.state
        self._groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        self._fastest = max(optimizer.param_groups, key=lambda group: float(group["lr"]))
        states = map(self._states.get, (*self._fastest["params"], *self._groups))
        self._clock: Options = next(filter(None, states), {})  # The bounds read its count of steps.

    def _has_stepped(self, parameter: Tensor) -> bool:
        state = self._states.get(parameter, {})
        return self._rule.diagonal is None or float(state.get("step", 0)) > 0

    @property
    def is_ready(self) -> bool:
        """Whether P is defined. An adaptive optimizer must have taken a step."""
        return any(map(self._has_stepped, self._groups))

    @property
    def threshold(self) -> float:
        """The preconditioned sharpness above which full-batch steps diverge (Cohen et al. 2022)."""
        if any(group.get("maximize") for group in self._groups.values()):
            return math.nan  # An ascent is bounded by the other end of the spectrum.
        rate = float(self._fastest["lr"])
        return self._rule.bound(self._fastest, self._clock) / rate if rate else math.inf

    def is_identity(self, parameters: Mapping[str, Tensor]) -> bool:
        is_plain = self._rule.diagonal is None
        return is_plain and all(self._relative_rate(p) == 1 for p in parameters.values())

    def _relative_rate(self, parameter: Tensor) -> float:
        """The fastest group's threshold over that of the parameter's group.

        Steps of period two solve bound · θ = lr · P⁻¹Hθ in each group. With this factor on P⁻¹,
        they set in at one threshold, whatever the groups' rates and momenta.
        """
        if parameter not in self._groups or not parameter.requires_grad:
            return 0.0
        groups = self._groups[parameter], self._fastest
        own, fastest = (float(group["lr"]) for group in groups)
        own_bound, bound = (self._rule.bound(group, self._clock) for group in groups)
        return (own / fastest if fastest else 1.0) * (
            bound / own_bound if own_bound != bound else 1
        )

    @torch.no_grad()
    def inverse_roots(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """P^(−1/2), by name. It is zero for a parameter that does not move."""
        if not any(p in self._groups for p in parameters.values()):
            raise InvalidArgument("The optimizer has none of the operator's parameters.")
        if not self.is_ready:
            raise CamberError("The optimizer has no preconditioner before its first step.")

        def inverse_root(parameter: Tensor) -> Tensor:
            rate = self._relative_rate(parameter) if self._has_stepped(parameter) else 0.0
            if self._rule.diagonal is None or not rate:
                return _wide(torch.ones_like(parameter)) * rate**0.5
            diagonal = self._rule.diagonal(self._groups[parameter], self._states[parameter])
            return (rate / diagonal).sqrt().nan_to_num(nan=torch.nan, posinf=0.0)

        return {name: inverse_root(parameter) for name, parameter in parameters.items()}


class _Scaled(Derived):
    """S A S, for a diagonal S."""

    def __init__(self, operand: Operator, diagonal: Tensor) -> None:
        layout = operand.column_layout
        super().__init__(
            [operand], operand.shape, symmetric=operand.symmetric, rows=layout, columns=layout
        )
        self.operand, self._diagonal = operand, self._own(diagonal)[:, None]

    def _matmat(self, V: Tensor) -> Tensor:
        return self._diagonal * self.operand._matmat(self._diagonal * V)

    def _rmatmat(self, U: Tensor) -> Tensor:
        return self._diagonal * self.operand._rmatmat(self._diagonal * U)

    def _describe(self) -> str:
        return f"preconditioned({self.operand._describe()})"


def parameters_of(A: Operator, optimizer: Any) -> dict[str, Tensor]:
    """Those of the optimizer's parameters that `A` has, by name."""
    layout, groups = A.column_layout, unwrapped(optimizer).param_groups
    if layout is None or layout != A.row_layout or layout.resolve is None:
        raise InvalidArgument(
            f"The rows and columns of {A!r} must be the same parameters of a model in memory."
        )
    found = {
        name: p for group in groups for p in group["params"] for name in layout.resolve(p) or ()
    }
    return {name: found[name] for name in layout.shapes if name in found}


def preconditioned(A: Operator, optimizer: torch.optim.Optimizer) -> Operator:
    """P^(−1/2) A P^(−1/2), for the diagonal P that an optimizer divides gradients by just now.

    For the Hessian, its largest eigenvalue is the preconditioned sharpness (Cohen et al. 2022).

    Args:
        A: An operator over a model's parameters.
        optimizer: `SGD`, with P = I; or `Adam`, `AdamW`, `RMSprop` or `Adagrad`, with P = √v̂ + ε,
            after its first step. Where groups differ in `lr` or momentum, each one's P is
            multiplied by its threshold of stability over that of the group with the largest `lr`.
            A parameter that the optimizer does not move has rows of zeros.
    """
    A, preconditioning = to_operator(A), Preconditioning(optimizer)
    roots = preconditioning.inverse_roots(parameters_of(A, optimizer))
    zeros = A.unflatten(A.xp.zeros(A.shape[1], dtype=A.dtype, device=A.device))
    return _Scaled(A, A._flatten(zeros | {name: x.to(A.device) for name, x in roots.items()}))
