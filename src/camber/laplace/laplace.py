"""A Gaussian posterior over the parameters of a trained model."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial, wraps
from numbers import Integral
from typing import Any, Self, TypeVar, cast

from array_api_compat import array_namespace, is_jax_array

from camber.base.errors import CamberError, InvalidArgument, require_count, warn_of_changes
from camber.base.float32 import at_full_precision, full_float32
from camber.base.frameworks import is_for_jax, is_jax_objective
from camber.base.quantities import KFLR, DiagGGN, KroneckerQuantity
from camber.laplace.evidence import Evidence
from camber.laplace.front import Front, front_for
from camber.laplace.likelihood import DISTRIBUTION, GAUSSIAN, Fit, Likelihood
from camber.laplace.prediction import Prediction
from camber.laplace.structures import structure_of
from camber.laplace.tuning import best_multiple
from camber.linalg.derivatives import Scalar, constant, is_tracked, scalar
from camber.linalg.layout import Array, Layout

Precision = Scalar | Mapping[str, Scalar]
Method = TypeVar("Method", bound=Callable[..., Any])


def _on_model(method: Method) -> Method:
    """Runs it in full float32 and outside inference mode, whose tensors could not be kept."""

    @wraps(method)
    def wrapper(self: "Laplace", *args: Any, **kwargs: Any) -> Any:
        with full_float32(), self._front.running():
            return method(self, *args, **kwargs)

    return cast(Method, wrapper)


class Laplace:
    """The posterior N(θ, Π⁻¹) with Π = H / (σ²τ) + D (MacKay 1992; Daxberger et al. 2021).

    H is the GGN of the summed negative log-likelihood, so no result depends on the loss's
    `reduction`. The prior N(0, D⁻¹) takes the place of the objective's `penalty`. Building the
    posterior reads the training data, and nothing else does. `camber.save` stores it.

    Args:
        train: A PyTorch or JAX objective. Its loss sets the likelihood: a cross-entropy, a binary
            cross-entropy, a squared error, or for an output of `torch.distributions`, its negative
            `log_prob` or `FisherLoss`. Its `params` may be just a last layer or an adapter.
        curvature: A Kronecker quantity, `DiagGGN()`, `"full"`, or a number of top eigenpairs.
        prior_precision: D, as a number or a dict with one for each parameter.
        noise: σ, the standard deviation of a Gaussian likelihood.
        temperature: τ, which divides the log-likelihood.

    Attributes:
        prior_precision: As above. It may be set, as may `noise` and `temperature`.
        mean: θ, by name.
    """

    def __init__(
        self,
        train: Any,
        curvature: KroneckerQuantity | DiagGGN | str | int = KFLR(),  # noqa: B008 (it is frozen)
        prior_precision: Precision = 1.0,
        noise: Scalar = 1.0,
        temperature: Scalar = 1.0,
    ) -> None:
        _require_curvature(curvature)
        self.prior_precision, self.noise, self.temperature = prior_precision, noise, temperature
        front = front_for(is_jax=is_for_jax("Laplace", train))
        with full_float32(), front.running():
            self.mean = front.values_of(train)
            self._likelihood, reading = front.read(train)
            self._settings()
            is_empirical = isinstance(curvature, KroneckerQuantity) and curvature.empirical
            if is_empirical and self.likelihood in (GAUSSIAN, DISTRIBUTION):
                raise InvalidArgument(
                    "The empirical Fisher is not on the scale of this likelihood's curvature. Use "
                    "KFAC(), which takes one backward pass too."
                )
            found, self._fit = front.fit(train, reading, curvature)
            self._hold(found)
            self._signature, self._template = front.signature(train), front.template(train)
            self._attributes = front.settings(train)

    @property
    def _is_jax(self) -> bool:
        return is_jax_array(next(iter(self.mean.values())))

    @property
    def _front(self) -> Front:
        return front_for(is_jax=self._is_jax)

    def _hold(self, curvature: Any) -> None:
        structure = structure_of(curvature, self._layout)
        self._predictor = self._front.predictor(structure, self._likelihood)

    @property
    def likelihood(self) -> str:
        """`"softmax"`, `"bernoulli"`, `"gaussian"` or `"distribution"`."""
        return self._likelihood.kind

    @property
    def _layout(self) -> Layout:
        return Layout({name: value.shape for name, value in self.mean.items()})

    def _positive(self, name: str, value: Any) -> Scalar:
        like = next(iter(self.mean.values()))
        if is_tracked(constant(value)):
            raise CamberError(f"{name} has no value under jax.jit or jax.vmap. Use jax.grad alone.")
        number = scalar(name, value, array_namespace(like), like.dtype, like.device)
        if constant(number) <= 0:
            raise InvalidArgument(f"{name} must be positive, not {float(constant(number))}.")
        return number

    def _settings(
        self, precision: Precision | None = None, noise: Scalar | None = None
    ) -> tuple[dict[str, Scalar], Scalar, Scalar]:
        """The precision of each parameter, the noise and the temperature, all checked."""
        given: Any = self.prior_precision if precision is None else precision
        given = given if isinstance(given, Mapping) else dict.fromkeys(self.mean, given)
        missing, unknown = sorted(self.mean.keys() - given), sorted(given.keys() - self.mean)
        if missing or unknown:
            raise InvalidArgument(
                f"prior_precision needs one entry for each parameter. Missing: {missing}. "
                f"Unknown: {unknown}."
            )
        distinct = {id(own): own for own in given.values()}
        checked = {key: self._positive("prior_precision", own) for key, own in distinct.items()}
        noise = self._positive("noise", self.noise if noise is None else noise)
        if self.likelihood != GAUSSIAN and constant(noise) != 1:
            raise InvalidArgument(f"A {self.likelihood} likelihood has no noise. Use temperature.")
        precisions = {name: checked[id(given[name])] for name in self.mean}
        return precisions, noise, self._positive("temperature", self.temperature)

    def _dampings(self) -> tuple[dict[str, float], float]:
        """d and a such that Π⁻¹ = a (C + d)⁻¹, for the curvature C on the objective's own scale."""
        precisions, noise, temperature = self._settings()
        self._require_groups(precisions)
        factor = float(constant(noise**2 * temperature)) * self._fit.scale
        return {name: float(constant(own)) * factor for name, own in precisions.items()}, factor

    def _require_groups(self, precisions: Mapping[str, Scalar]) -> None:
        for names in self._predictor.structure.groups:
            values = [precisions[name] for name in names]
            if len({own if isinstance(own, float) else id(own) for own in values}) > 1:
                raise InvalidArgument(
                    f"{' and '.join(names)} share a block, and so need one prior precision: the "
                    'same number, or the same tensor. Use bias="separate" to give each its own.'
                )

    def _evidence(self) -> Evidence:
        structure, is_gaussian = self._predictor.structure, self.likelihood == GAUSSIAN
        return Evidence(structure, self._fit, self.mean, is_gaussian=is_gaussian)

    @at_full_precision
    def log_evidence(
        self, prior_precision: Precision | None = None, noise: Scalar | None = None
    ) -> Array:
        """The log marginal likelihood of the training data. It is not divided by N.

        It is differentiable in the precisions and the noise, which default to the posterior's own.
        """
        settings = self._settings(prior_precision, noise)
        self._require_groups(settings[0])
        return self._evidence().value(*settings)

    @_on_model
    def tune(
        self,
        validation: Any = None,
        per_parameter: bool = False,
        *,
        noise: bool = True,
        draws: int | None = None,
    ) -> Self:
        """Sets `prior_precision`, and a Gaussian's `noise`. It returns the posterior.

        Args:
            validation: Minimise the log loss of the predictions on this data. Default: maximise
                the evidence.
            per_parameter: Give each parameter its own precision. With `validation`, the evidence
                proposes their ratios, which are kept if they predict better than equal ones.
            noise: With `False`, the noise stays as it is.
            draws: As in `predict`, for a `validation` with very many outputs.
        """
        require_count("draws", draws, optional=True)
        current, sigma, temperature = map(_plain, self._settings())
        fixed = None if noise and self.likelihood == GAUSSIAN else sigma

        @at_full_precision
        def maximise(*, per_parameter: bool) -> tuple[dict[str, float], float]:
            if validation is not None and self._fit.loss is None:  # The search starts from here.
                first = next(iter(current.values()))
                return current if per_parameter else dict.fromkeys(current, first), 1.0
            return self._evidence().maximise(fixed, temperature, per_parameter=per_parameter)

        if validation is None:
            precisions, sigma = maximise(per_parameter=per_parameter)
        else:
            objective, scale = self._checked(validation), temperature * self._fit.scale
            sums_at, choices = self._predictor.validation(objective, scale, draws), []
            for is_split in {False, bool(per_parameter)}:
                start, sigma = maximise(per_parameter=is_split)
                dampings = {name: own * sigma**2 * scale for name, own in start.items()}
                choices.append((best_multiple(partial(sums_at, dampings), fixed), dampings))
            choice, dampings = min(choices, key=lambda pair: pair[0].loss)
            sigma = fixed or choice.noise or 1.0
            precisions = {
                n: choice.multiple * own / (sigma**2 * scale) for n, own in dampings.items()
            }
        self.prior_precision = precisions if per_parameter else next(iter(precisions.values()))
        self.noise = sigma
        return self

    @_on_model
    def predict(
        self, x: Any, covariance: bool = False, *, outputs: Any = None, draws: int | None = None
    ) -> Prediction:
        """The mean and the variance of each output under the linearised model.

        It takes a backward pass for each output of a sample, and forms no Jacobian. If that will
        take over two minutes, it warns at the start.

        Args:
            x: The model's input (a tensor, a tuple of arguments or a dict of keywords; in JAX, what
                `apply` takes), or an objective. Samples follow their positions in its data set,
                also if that is shuffled.
            covariance: Also give the covariances between each sample's outputs.
            outputs: Only these: a list or a slice of the classes, or else of the last axis. A tuple
                indexes each axis after the samples', so `(-1, [3, 7])` is two tokens at the last
                position. A softmax is then over the chosen classes alone.
            draws: Estimate the variances from this many draws of the parameters, at a cost that
                does not grow with the outputs. The relative error is √(2 / draws).
        """
        require_count("draws", draws, optional=True)
        if not (is_jax_objective(x) or self._front.is_objective(x)):
            if self._template is None:
                raise InvalidArgument(
                    "A loaded posterior has no model. Call .attach(model), or pass an Objective."
                )
            x = self._front.on_input(self._template, self._likelihood, x)
        objective, options = self._checked(x), {"outputs": outputs, "draws": draws}
        found = self._predictor.predict(
            objective, *self._dampings(), covariance=covariance, **options
        )
        return replace(found, noise=_plain(self.noise))

    @at_full_precision
    def sample(self, count: int, *, seed: int | None = None) -> dict[str, Array]:
        """(count, …) draws of the parameters, by name. By default each call gives new ones."""
        require_count("count", count)
        dampings, factor = self._dampings()
        draws = self._predictor.structure.draws(dampings, count, seed)
        return {name: mean + factor**0.5 * draws[name] for name, mean in self.mean.items()}

    def attach(self, model: Any) -> Self:
        """Gives a loaded posterior its model, so that `predict` takes inputs, and returns it.

        Args:
            model: The model, or an objective on it, whose settings such as `memory` then serve.
                In JAX it is an objective.
        """
        objective = model if is_jax_objective(model) else self._front.of_model(model, self._layout)
        self._template = self._front.template(self._checked(objective))
        return self

    def _checked(self, objective: Any) -> Any:
        """The objective with the posterior's parameters, if its model is the fitted one."""
        front, structure = self._front, self._predictor.structure
        if is_jax_objective(objective) and not self._is_jax:
            raise InvalidArgument("This posterior is of a PyTorch model, and the objective JAX's.")
        if front.signature(objective) != self._signature:
            raise CamberError(
                "The model differs from the one that this posterior was fitted to, in a parameter, "
                "a buffer, a module or its settings. Restore it, or fit a new posterior."
            )
        warn_of_changes(self._attributes, front.settings(objective), "the posterior was fitted")
        held = self.mean, structure.curvature
        if (moved := front.beside(objective, structure, held)) is not held:
            self.mean = moved[0]
            self._hold(moved[1])
        return front.restricted(objective, self._layout)

    def fields(self) -> dict[str, Any]:
        """What a file holds of it."""
        precisions, noise, temperature = map(_plain, self._settings())
        is_split = isinstance(self.prior_precision, Mapping)
        return {
            "mean": self.mean,
            "curvature": self._predictor.structure.curvature,
            "likelihood": asdict(self._likelihood),
            "fit": asdict(self._fit),
            "signature": self._signature,
            "attributes": self._attributes,
            "prior_precision": precisions if is_split else next(iter(precisions.values())),
            "noise": noise,
            "temperature": temperature,
        }

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        own = object.__new__(cls)
        own.mean, own._signature, own._template = fields["mean"], fields["signature"], None
        own._attributes = fields.get("attributes", {})
        own.prior_precision, own.noise = fields["prior_precision"], fields["noise"]
        own.temperature, own._fit = fields["temperature"], Fit(**fields["fit"])
        own._likelihood = Likelihood(**fields["likelihood"])
        own._hold(fields["curvature"])
        return own

    def __repr__(self) -> str:
        structure = type(self._predictor.structure).__name__.lower()
        return f"<Laplace: {self.likelihood}, {structure}, {self._layout.size:,} parameters>"


def _plain(value: Any) -> Any:
    """A scalar, or a dict of them, as floats."""
    if isinstance(value, Mapping):
        return {name: _plain(own) for name, own in value.items()}
    return float(constant(value))


def _require_curvature(curvature: Any) -> None:
    if isinstance(curvature, DiagGGN) and not curvature.per_sample:
        return
    if isinstance(curvature, KroneckerQuantity) or (
        isinstance(curvature, str) and curvature == "full"
    ):
        return
    if not isinstance(curvature, Integral):
        raise InvalidArgument(
            "curvature must be a Kronecker quantity such as camber.KFLR(), camber.DiagGGN(), "
            f'"full", or a number of eigenpairs, not {curvature!r}.'
        )
    require_count("The number of eigenpairs", curvature)
