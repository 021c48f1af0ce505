"""What a report holds. `report.json` is these records, field by field."""

from dataclasses import dataclass, field

import numpy as np

from camber import __version__
from camber.linalg.results import Density


@dataclass(frozen=True)
class Extremes:
    """Eigenvalues from one end of the spectrum, the outermost first."""

    values: list[float]
    residuals: list[float]
    converged: bool
    matvecs: int


@dataclass(frozen=True)
class Trace:
    value: float
    stderr: float
    matvecs: int


@dataclass(frozen=True)
class Quadrature:
    nodes: list[float]
    weights: list[float]
    matvecs: int

    def curve(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """A grid and the smoothed density, clipped at 1% of the height of a single eigenvalue."""
        grid, heights = Density(np.array(self.nodes), np.array(self.weights), self.matvecs)._curve()
        single = heights.max() / max(1.0, size * max(self.weights))
        return grid, np.maximum(heights, single / 100)


@dataclass(frozen=True)
class Layer:
    """The chosen parameters of one module. `None` stands for what the model does not allow.

    Attributes:
        curvature: The trace of its block of the GGN.
        top_share: The squared norm of its part of the top eigenvector.
        gradient: The norm of the mean sample gradient ḡ.
        noise: The root of meanₙ ‖gₙ − ḡ‖².
        noise_scale: (noise / gradient)², if the gradient is not zero.
    """

    name: str
    parameters: int
    curvature: float | None
    top_share: float
    gradient: float
    noise: float | None
    noise_scale: float | None


@dataclass(frozen=True)
class Preview:
    """How a person would recognise a sample: where it is, its text or class, and a base64 PNG."""

    name: str
    text: str = ""
    image: str | None = None


@dataclass(frozen=True)
class Sample:
    preview: Preview
    gradient_norm: float
    loss: float


@dataclass(frozen=True)
class Slice:
    """The loss along a unit vector v. A loss that is not finite is `None`.

    Attributes:
        slope: ⟨∇L, v⟩.
        curvature: ⟨v, Hv⟩.
    """

    distances: list[float]
    losses: list[float | None]
    slope: float
    curvature: float


@dataclass(frozen=True)
class Report:
    """Everything that was measured.

    Attributes:
        stable_step: 2 / λ for the top eigenvalue λ, if that is positive.
        curvature_draws: The Monte-Carlo draws behind the layers' curvature; `None` if it is exact.
        unavailable: The reason why `"curvature"` or `"per_sample"` results are missing.
        notes: Warnings, and what was left out of the data.
    """

    title: str
    credit: str
    model: str
    parameters: int
    samples: int
    reduction: str
    dtype: str
    device: str
    ranks: int
    seed: int
    effort: str
    seconds: float
    loss: float
    gradient_norm: float
    largest: Extremes
    smallest: Extremes
    stable_step: float | None
    trace: Trace
    density: Quadrature
    layers: list[Layer]
    curvature_draws: int | None
    top_samples: list[Sample]
    median_gradient_norm: float | None
    along_top: Slice
    along_random: Slice
    unavailable: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    format: int = 1
    camber: str = __version__
