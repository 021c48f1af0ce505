"""How much work a report spends on each measurement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """The settings behind `--effort`.

    Attributes:
        largest: Eigenvalues from the top of the spectrum.
        smallest: Eigenvalues from its bottom.
        tol: Their goal for ‖Hv − λv‖ / |λ|.
        max_matvecs: The most products for each end.
        trace_matvecs: Products for the trace.
        probes: Random vectors for the density.
        steps: Products for each of them.
        exact_columns: The most backward passes per batch for an exact GGN diagonal.
        draws: Monte-Carlo samples for the GGN diagonal, where the exact one would take more.
        points: Losses on each side of the parameters, along each direction.
    """

    largest: int
    smallest: int
    tol: float
    max_matvecs: int
    trace_matvecs: int
    probes: int
    steps: int
    exact_columns: int
    draws: int
    points: int


EFFORTS = {
    "low": Effort(3, 1, 1e-2, 40, 24, 1, 24, 10, 2, 4),
    "medium": Effort(10, 1, 1e-3, 200, 75, 4, 36, 32, 8, 8),
    "high": Effort(20, 5, 1e-4, 2000, 399, 16, 96, 256, 32, 16),
}
