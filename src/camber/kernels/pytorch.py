"""The tangent kernel of PyTorch objectives."""

from torch import Tensor

from camber.base.errors import CamberError, InvalidArgument
from camber.curvature.dense import tangent_kernel
from camber.curvature.outputs import outputs_only
from camber.kernels.pacing import PacedUnits
from camber.objective.objective import Objective
from camber.runtime.order import by_position
from camber.runtime.plan import Plan


def ntk(objectives: list[Objective], outputs: str) -> Tensor:
    """`camber.ntk` for one objective or two."""
    a, plans = objectives[0], [Plan.of(objective, "ntk") for objective in objectives]
    if objectives[-1].model is not a.model or objectives[-1].layout != a.layout:
        raise InvalidArgument("The two objectives must have the same model and the same `params`.")
    sides = list(zip(map(outputs_only, map(by_position, objectives)), plans, strict=True))
    kernel = tangent_kernel(sides, outputs, PacedUnits(a, "Have `forward` return fewer outputs."))
    if not bool(kernel.isfinite().all()):
        raise CamberError(
            "The kernel is not finite, although the output is. Some operation has no finite "
            "derivative here (a root or a norm at zero), or overflows."
        )
    return kernel
