"""The values of `HBP`'s strategies."""

from typing import ClassVar


class LossHessianStrategy:
    """The loss Hessian as an exact square root, as a sampled one, or summed over the batch."""

    EXACT, SAMPLING, SUM = "exact", "sampling", "sum"
    CHOICES: ClassVar = [EXACT, SAMPLING, SUM]


class BackpropStrategy:
    """What travels backwards: each sample's square root, or one matrix for the whole batch."""

    SQRT, BATCH_AVERAGE = "sqrt", "average"
    CHOICES: ClassVar = [BATCH_AVERAGE, SQRT]


class ExpectationApproximation:
    """The factor A: the mean of the inputs' outer products, or the outer product of their mean."""

    BOTEV_MARTENS, CHEN = "E[J^T E(H) J]", "E(J^T) E(H) E(J)"
    CHOICES: ClassVar = [BOTEV_MARTENS, CHEN]
