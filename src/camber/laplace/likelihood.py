"""What the training loss says of the likelihood."""

from dataclasses import dataclass

from camber.base.errors import InvalidArgument

SOFTMAX, BERNOULLI, GAUSSIAN, DISTRIBUTION = "softmax", "bernoulli", "gaussian", "distribution"


@dataclass(frozen=True)
class Likelihood:
    """The kind of likelihood, and where it reads the output.

    An axis is that of a softmax's classes, or −1 for another kind. It is `None` if the loss reads
    something else than the entries of that tensor.

    Attributes:
        axis: In the objective's output.
        model_axis: In what the model itself returns.
        has_link: Whether a log-softmax or a sigmoid comes last. The output is then its input.
    """

    kind: str
    axis: int | None = -1
    model_axis: int | None = -1
    has_link: bool = False


def matching(found: Likelihood, trained: Likelihood) -> Likelihood:
    if found.kind != trained.kind:
        raise InvalidArgument(
            f"The posterior has a {trained.kind} likelihood, and this objective a {found.kind} one."
        )
    return found


@dataclass(frozen=True)
class Fit:
    """What the training data leaves behind, beside the curvature C.

    Attributes:
        loss: L, the summed negative log-likelihood; for a Gaussian, half the summed squared error.
            It is `None` if the data has no targets.
        terms: How many terms L has.
        scale: C over the GGN of L.
    """

    loss: float | None
    terms: float
    scale: float
