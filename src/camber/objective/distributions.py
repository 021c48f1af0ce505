"""An output that is a `torch.distributions` object, taken apart into tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, distributions as D

from camber.base.errors import CamberError

# Logits serve in place of probabilities, as a Hessian in those spans too many magnitudes.
ARGUMENTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([D.Normal, D.LogNormal, D.Laplace, D.Cauchy, D.Gumbel], ("loc", "scale")),
    **dict.fromkeys([D.Bernoulli, D.Categorical, D.OneHotCategorical, D.Geometric], ("logits",)),
    **dict.fromkeys([D.Poisson, D.Exponential], ("rate",)),
    D.HalfNormal: ("scale",),
    D.StudentT: ("df", "loc", "scale"),
    D.MultivariateNormal: ("loc", "scale_tril"),
    D.LowRankMultivariateNormal: ("loc", "cov_factor", "cov_diag"),
    D.Binomial: ("total_count", "logits"),
    D.Gamma: ("concentration", "rate"),
    D.Beta: ("concentration1", "concentration0"),
    D.Dirichlet: ("concentration",),
}
_FIXED_BIJECTIONS = (D.TanhTransform, D.SigmoidTransform, D.ExpTransform, D.SoftplusTransform)


@dataclass(frozen=True)
class Parametrized:
    """A distribution as a record of tensors, which can be split, joined and differentiated.

    Attributes:
        arguments: Those of the family's constructor, each with the whole batch shape.
        wrappers: What was put around that distribution, and changes no divergence.
    """

    family: type
    arguments: dict[str, Tensor]
    wrappers: tuple[Callable[..., D.Distribution], ...] = ()

    @classmethod
    def of(cls, distribution: Any) -> "Parametrized":
        kind = _known_class(distribution)
        if kind in ARGUMENTS:
            return cls(kind, {name: getattr(distribution, name) for name in ARGUMENTS[kind]})
        if kind is D.Independent:
            options = {"reinterpreted_batch_ndims": distribution.reinterpreted_batch_ndims}
        elif kind is D.TransformedDistribution and all(map(_is_fixed, distribution.transforms)):
            options = {"transforms": distribution.transforms}
        else:
            raise CamberError(
                f"camber cannot take this {type(distribution).__name__} apart. It knows "
                f"{', '.join(sorted(family.__name__ for family in ARGUMENTS))}, and those within "
                "Independent or under a transform without parameters."
            )
        inner = cls.of(distribution.base_dist)
        return replace(inner, wrappers=(*inner.wrappers, partial(kind, **options)))

    def base(self) -> Any:
        """The distribution without its wrappers. A count is no variable."""
        arguments = {n: x.detach() if n == "total_count" else x for n, x in self.arguments.items()}
        return self.family(**arguments, validate_args=False)

    def build(self) -> D.Distribution:
        distribution = self.base()
        for wrap in self.wrappers:
            distribution = wrap(distribution, validate_args=False)
        return distribution


def _known_class(distribution: Any) -> type | None:
    """The class of PyTorch whose density it has, as a subclass may only add methods."""
    kind = type(distribution)
    own = next((base for base in kind.__mro__ if base.__module__.startswith(D.__name__)), None)
    return own if own and getattr(kind, "log_prob", None) is getattr(own, "log_prob", 0) else None


def _is_fixed(transform: Any) -> bool:
    if type(transform) is D.ComposeTransform:
        return all(map(_is_fixed, transform.parts))
    if type(transform) is D.AffineTransform:
        return not any(getattr(x, "requires_grad", False) for x in (transform.loc, transform.scale))
    return type(transform) in _FIXED_BIJECTIONS


def as_given(output: Any) -> Any:
    """The output as the user's loss expects it."""
    return output.build() if isinstance(output, Parametrized) else output
