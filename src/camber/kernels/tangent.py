"""The empirical neural tangent kernel."""

from typing import Literal

from torch import Tensor

from camber.base.errors import CamberError, InvalidArgument, require_choice
from camber.curvature.dense import tangent_kernel
from camber.curvature.outputs import outputs_only
from camber.kernels.pacing import PacedUnits
from camber.objective.objective import Objective
from camber.runtime.order import by_position
from camber.runtime.plan import Plan


def ntk(
    a: Objective,
    b: Objective | None = None,
    outputs: Literal["full", "diagonal", "trace"] = "full",
) -> Tensor:
    """The neural tangent kernel J_a J_bᵀ (Jacot, Gabriel and Hongler 2018).

    No Jacobian is formed: a linear map's share is a product of the kernels of its inputs and of
    its cotangents (Novak, Sohl-Dickstein and Schoenholz 2022). It takes one backward pass for each
    of a sample's C outputs, and more passes over the data if `a.memory` is short. Samples
    follow their positions in the data set, also where a `DataLoader` shuffles it.

    Args:
        a: An objective with N samples. Its loss and its targets do not enter, so
            `Objective(model, data=x)` will do. With a `group`, the samples are this rank's.
        b: An objective with M samples, on the same model and `params`. Default: `a`.
        outputs: `"full"` gives (N·C, M·C), with the rows of `Jacobian`. `"diagonal"` gives the
            (N, M, C) entries for equal outputs, and `"trace"` their (N, M) sum.
    """
    require_choice("outputs", outputs, ("full", "diagonal", "trace"))
    objectives = [a] if b is None or b is a else [a, b]
    plans = [Plan.of(objective, "ntk") for objective in objectives]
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
