"""The empirical neural tangent kernel."""

from typing import Any, Literal

from camber.base.errors import require_choice
from camber.base.frameworks import is_for_jax
from camber.linalg.layout import Array


def ntk(a: Any, b: Any = None, outputs: Literal["full", "diagonal", "trace"] = "full") -> Array:
    """The neural tangent kernel J_a J_bᵀ (Jacot, Gabriel and Hongler 2018).

    No Jacobian is formed: a linear map's share is a product of the kernels of its inputs and of
    its cotangents (Novak, Sohl-Dickstein and Schoenholz 2022). It takes one backward pass for each
    of a sample's C outputs, and more passes over the data if `a.memory` is short. Samples
    follow their positions in the data set, also where a `DataLoader` shuffles it.

    Args:
        a: A PyTorch or JAX objective with N samples. Its loss and its targets do not enter, so
            `Objective(model, data=x)` will do. With a `group`, the samples are this rank's.
        b: An objective with M samples, on the same model and `params`. Default: `a`.
        outputs: `"full"` gives (N·C, M·C), with the rows of `Jacobian`. `"diagonal"` gives the
            (N, M, C) entries for equal outputs, and `"trace"` their (N, M) sum.
    """
    require_choice("outputs", outputs, ("full", "diagonal", "trace"))
    objectives = [a] if b is None or b is a else [a, b]
    # The imports are late, as each loads its framework.
    if is_for_jax("ntk", *objectives):
        from camber.jax.outputs import ntk as in_jax

        return in_jax(objectives, outputs)
    from camber.kernels.pytorch import ntk as in_pytorch

    return in_pytorch(objectives, outputs)
