"""Eigenpairs from any end of the spectrum, with SciPy's names for the ends."""

from typing import Any

import numpy as np
import torch

from camber.base.errors import require_choice, require_count
from camber.compat.hessian_eigenthings.search import Search, in_order

_ENDS = {"LM": "magnitude", "LA": "largest", "SA": "smallest"}
_PRODUCTS_PER_RESTART = 8  # for each wanted vector


def lanczos(
    operator: Any,
    num_eigenthings: int = 10,
    which: str = "LM",
    max_steps: int = 20,
    tol: float = 1e-6,
    num_lanczos_vectors: int | None = None,
    init_vec: Any = None,
    use_gpu: bool = False,
    fp16: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The (k,) values, ascending, and the (k, P) vectors, as NumPy arrays.

    Args:
        operator: An object with `size` and `apply`.
        num_eigenthings: k.
        which: The largest or the smallest magnitudes, `"LM"` or `"SM"`; the largest or the
            smallest values, `"LA"` or `"SA"`; or `"BE"`, half from each end.
        max_steps: Restarts, of 8 (k + 2) products each. It warns if they do not suffice.
        tol: The goal for ‖Av − λv‖ / |λ| of each pair, as far as the precision allows.
        num_lanczos_vectors: The size of the basis, if it exceeds 2 k + 20.
        init_vec: A vector to start from.
        use_gpu: Keep the vectors on a GPU, if there is one.
        fp16: Has no effect.
    """
    require_choice("which", which, (*_ENDS, "SM", "BE"))
    require_count("num_eigenthings", num_eigenthings)
    search, k = Search(operator, use_gpu, tol, init_vec), num_eigenthings
    limits = max_steps * _PRODUCTS_PER_RESTART, num_lanczos_vectors
    if which == "SM":
        found = [search.nearest_zero(k, *limits)]
    else:
        counts = {"smallest": k // 2, "largest": k - k // 2} if which == "BE" else {_ENDS[which]: k}
        found = [search.extreme(count, end, *limits) for end, count in counts.items() if count]
    values, rows = (torch.cat(parts) for parts in zip(*found, strict=True))
    return in_order(values, rows, descending=False)
