"""What `collect` can be asked for: plain descriptions that both frameworks take.

ℓₙ is the loss of sample n, scaled so that the objective less its penalty is the mean (or the sum)
of the ℓₙ, and gₙ = ∇ℓₙ. A result is a dict from parameter name to tensor unless said otherwise.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from operator import index
from typing import Literal

from camber.base.errors import InvalidArgument, require_choice, require_count


@dataclass(frozen=True)
class Quantity:
    """The base of the descriptions."""


@dataclass(frozen=True)
class Loss(Quantity):
    """The value of the objective: a scalar."""


@dataclass(frozen=True)
class SampleLosses(Quantity):
    """The (N,) tensor of ℓₙ."""


@dataclass(frozen=True)
class Gradient(Quantity):
    """The gradient of the objective."""


@dataclass(frozen=True)
class SampleGradients(Quantity):
    """The gₙ, of shape (N, …).

    Args:
        indices: Positions in the data, in any order and with repeats. Default: all samples.
    """

    indices: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.indices is None:
            return
        given = self.indices.tolist() if hasattr(self.indices, "tolist") else self.indices
        if not hasattr(given, "__iter__") or any(
            isinstance(i, bool) or not hasattr(i, "__index__") or i < 0 for i in given
        ):
            raise InvalidArgument(f"indices must be positions counted from 0, not {given!r}.")
        object.__setattr__(self, "indices", tuple(map(index, given)))


@dataclass(frozen=True)
class SampleSquaredNorms(Quantity):
    """‖gₙ‖² of each parameter, of shape (N,). Their sum over the dict is the whole squared norm."""


@dataclass(frozen=True)
class SampleGram(Quantity):
    """The (N, N) tensor of ⟨gₙ, gₘ⟩ over all chosen parameters."""


@dataclass(frozen=True)
class ClippedGradient(Quantity):
    """The objective's reduction of the gₙ, each first clipped as a whole (Abadi et al. 2016).

    Without samples, as Poisson sampling may leave a batch, it is zero.

    Args:
        max_norm: The largest norm that a gₙ keeps. A privacy bound needs a summed loss, under
            which ℓₙ does not depend on the other samples.
    """

    max_norm: float

    def __post_init__(self) -> None:
        if math.isnan(self.max_norm) or self.max_norm <= 0:
            raise InvalidArgument(f"max_norm must be positive, not {self.max_norm!r}.")


@dataclass(frozen=True)
class SecondMoment(Quantity):
    """meanₙ gₙ²."""


@dataclass(frozen=True)
class Variance(Quantity):
    """meanₙ (gₙ − ḡ)²."""


@dataclass(frozen=True)
class GradientNoiseScale(Quantity):
    """tr Σ / ‖g‖², for the covariance Σ and the expectation g of a gₙ (McCandlish et al. 2018).

    It is the batch size at which a mean gradient has as much noise as signal: a scalar. Both parts
    are estimated without bias, so it needs N well above its value, and may be negative otherwise.
    """


@dataclass(frozen=True)
class DiagGGN(Quantity):
    """The diagonal of the generalised Gauss-Newton matrix (Dangel, Kunstner and Hennig 2020).

    Args:
        samples: `None` is exact. An integer gives an unbiased estimate from that many Monte-Carlo
            samples.
        per_sample: Give the diagonal for each ℓₙ, of shape (N, …).
    """

    samples: int | None = None
    per_sample: bool = False

    def __post_init__(self) -> None:
        require_count("samples", self.samples, optional=True)


@dataclass(frozen=True)
class SqrtGGN(Quantity):
    """Vectors of shape (columns, N, …) whose outer products sum to the GGN.

    Args:
        samples: `None` is exact. An integer gives that many columns, right in expectation.
    """

    samples: int | None = None

    def __post_init__(self) -> None:
        require_count("samples", self.samples, optional=True)


@dataclass(frozen=True)
class DiagHessian(Quantity):
    """The exact diagonal of the Hessian.

    Args:
        per_sample: Give the diagonal for each ℓₙ, of shape (N, …), without the penalty.
    """

    per_sample: bool = False


@dataclass(frozen=True)
class KroneckerQuantity(Quantity):
    """The options that all Kronecker-factored approximations of the GGN share."""

    _: KW_ONLY
    sharing: Literal["expand", "reduce"] = "expand"
    bias: Literal["separate", "joint"] = "separate"
    empirical: bool = False
    max_factor: int = 8192

    def __post_init__(self) -> None:
        require_choice("sharing", self.sharing, ("expand", "reduce"))
        require_choice("bias", self.bias, ("separate", "joint"))
        require_count("max_factor", self.max_factor)


@dataclass(frozen=True)
class KFAC(KroneckerQuantity):
    """Kronecker factors from Monte-Carlo samples (Martens and Grosse 2015): an operator.

    Args:
        samples: Monte-Carlo samples for each sample of the data.
        sharing: How to treat positions that share a weight, such as tokens (Eschenhagen et al.
            2023): `"expand"` takes each as a sample, `"reduce"` pools them first.
        bias: `"joint"` puts a bias into its weight's block, as one more input.
        empirical: Use the loss's gradient at the true targets in place of Monte-Carlo samples.
        max_factor: Of a factor wider than this, only the diagonal is kept.
    """

    samples: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("samples", self.samples)


@dataclass(frozen=True)
class KFLR(KroneckerQuantity):
    """Kronecker factors from the exact loss Hessian (Botev, Ritter and Barber 2017).

    It takes the keyword options of `KFAC`.
    """


@dataclass(frozen=True)
class KFRA(KroneckerQuantity):
    """Kronecker factors from a batch-averaged recursion (Botev, Ritter and Barber 2017).

    The model must be a chain of modules. It takes the keyword options of `KFAC`.
    """


@dataclass(frozen=True)
class EKFAC(KroneckerQuantity):
    """KFAC's eigenvectors with refitted eigenvalues (George et al. 2018). It takes two passes.

    It takes the keyword options of `KFAC`.

    Args:
        samples: As in `KFAC`. `None` uses the exact loss Hessian, as `KFLR` does.
    """

    samples: int | None = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("samples", self.samples, optional=True)
