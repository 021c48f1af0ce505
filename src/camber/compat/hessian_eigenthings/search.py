"""Hands an object with `size` and `apply` to `camber.eigh`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from camber.autograd.tensors import agree, noise_like
from camber.base.errors import ConvergenceWarning, InvalidArgument, require_count, warn
from camber.base.float32 import at_full_precision
from camber.linalg.algorithms.eigen import eigh
from camber.linalg.function_operator import as_operator


class Search:
    """The search for eigenpairs of one operator.

    Args:
        tol: The goal for each residual, relative to its eigenvalue.
            One that the precision cannot meet is raised.
        start: A vector near the first wanted one.
    """

    def __init__(
        self, operator: Any, use_gpu: bool, tol: float, start: Any, momentum: float = 0.0
    ) -> None:
        if not (hasattr(operator, "size") and callable(getattr(operator, "apply", None))):
            raise InvalidArgument(
                f"operator needs `size` and `apply`, which a {type(operator).__name__} lacks. Wrap "
                "its product in a LambdaOperator."
            )
        default = "cuda" if use_gpu and torch.cuda.is_available() else "cpu"
        like = torch.empty(
            int(np.prod(operator.size)),
            dtype=getattr(operator, "dtype", torch.float32),
            device=getattr(operator, "device", default),
        )
        self.matrix = as_operator(
            lambda vector: operator.apply(vector).detach().reshape(-1),
            len(like),
            dtype=like.dtype,
            device=like.device,
        )
        self.tol, self.momentum = max(tol, 100 * torch.finfo(like.dtype).eps), momentum
        self.start = start
        if start is not None:
            self.start = torch.as_tensor(start, dtype=like.dtype, device=like.device).flatten()
        # Lanczos needs one fixed matrix. Power iteration copes with a new batch for each product.
        probe = noise_like(like, torch.Generator().manual_seed(0))
        self.is_fixed = agree(self.matrix @ probe, self.matrix @ probe, 1e-3)

    def extreme(
        self, k: int, which: Any, steps: int, basis_size: int | None = None, matrix: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The (k,) values and the (k, P) vectors, within `steps` products for each vector."""
        require_count("num_eigenthings", k)
        require_count("The number of steps", steps)
        options: dict[str, Any] = {"basis_size": basis_size and max(basis_size, 2 * k + 20)}
        if not self.is_fixed:
            options = {"method": "power", "momentum": self.momentum}
        found = eigh(
            self.matrix if matrix is None else matrix,
            k,
            which=which,
            tol=self.tol,
            start=self.start,
            max_matvecs=steps * (k + 2),
            **options,
        )
        return found.values, found.vectors.T

    @at_full_precision
    def nearest_zero(self, k: int, steps: int, basis_size: int | None) -> tuple[Tensor, Tensor]:
        """The pairs of least magnitude: those of A within the lowest eigenvectors of A²."""
        square = as_operator(
            lambda vector: self.matrix @ (self.matrix @ vector),
            self.matrix.shape[0],
            dtype=self.matrix.dtype,
            device=self.matrix.device,
        )
        rows = self.extreme(k, "smallest", steps, basis_size, square)[1]
        images = (self.matrix @ rows.T).T
        values, turn = torch.linalg.eigh(images @ rows.T)
        rows, images = turn.T @ rows, turn.T @ images
        worst = float((images - values[:, None] * rows).norm(dim=1).max())
        if worst > self.tol**0.5 * float(values.abs().max()):
            warn(
                f"The eigenvalues nearest zero are known only to within {worst:.2g}. Use float64 "
                "and a lower tol, or ask for more of them.",
                ConvergenceWarning,
            )
        return values, rows


def in_order(values: Tensor, rows: Tensor, *, descending: bool) -> tuple[np.ndarray, np.ndarray]:
    order = values.argsort(descending=descending)
    return values[order].cpu().numpy(), rows[order].contiguous().cpu().numpy()
