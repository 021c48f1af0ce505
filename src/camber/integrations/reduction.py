"""How a trainer's loss depends on the size of its batch.

A trainer averages the losses of its batches, over accumulation and over ranks. A part of a batch
can stand for that only if the loss is a mean. A sum, for one, would look flatter than it is.
"""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from camber.autograd.fsdp import is_dtensor
from camber.base.errors import CamberError
from camber.base.quantities import Gradient, Loss
from camber.monitor.monitor import without_dropout
from camber.objective import batches
from camber.objective.batches import Batch
from camber.objective.forward import run_forward
from camber.objective.objective import Objective, variant
from camber.quantities.collection import collect
from camber.runtime import ranks

_TOLERANCE = 0.01  # Above the rounding of half precision, and below the error of taking a part.


def mean_of_batches(model: nn.Module, data: list[Batch], options: dict[str, Any]) -> Objective:
    """The mean of the batches' losses, each weighted by its samples, however those add up.

    Args:
        options: Keywords of `Objective`.
    """
    forward = partial(_for_each_sample, options.get("loss"), options.get("forward"))
    options = options | {"loss": None, "forward": forward, "reduction": "mean", "weight": None}
    return Objective(model, data=data, **options)


def _for_each_sample(loss: Any, forward: Any, model: nn.Module, batch: Batch) -> Tensor:
    output, target = run_forward(model, loss, forward, batch)
    value = output if loss is None else loss(output, target)
    return value.mean().expand(batches.count_samples(batch) or 1)


def is_mean(model: nn.Module, batch: Batch, options: dict[str, Any]) -> bool:
    """Whether the loss and its gradient's length stay as they are when each sample comes twice.

    It tries half of the batch, and so needs no more memory than that does.
    """
    count = batches.count_samples(batch) or 1
    some = list(range(min(count, max(count // 2, 2))))
    is_regular = batches.is_regular(batch, count)
    parts = [batches.take(batch, count, n * some) if is_regular else batch for n in (1, 2)]
    once, twice = (mean_of_batches(model, [part], options) for part in parts)
    if not all(ranks.gather(once.group, is_regular)):
        return False
    try:
        with without_dropout(model):
            pairs = zip(_sizes(once), _sizes(twice), strict=True)
    except CamberError:  # No target may count in this part. Any other fault recurs on the whole.
        return False
    return all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs)


def _sizes(objective: Objective) -> tuple[float, float]:
    # The measurement itself warns of random numbers, so this one need not.
    quiet = variant(objective, progress=False, is_training_step=True)
    loss, gradient = collect(quiet, Loss(), Gradient())
    squares: list[Any] = [part.square().sum() for part in gradient.values()]
    return float(loss), sum(float(x.full_tensor() if is_dtensor(x) else x) for x in squares) ** 0.5
