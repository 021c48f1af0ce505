"""The linear datamodeling score (Park et al. 2023)."""

from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from camber.base.errors import InvalidArgument
from camber.linalg.arrays import to_numpy


def lds(scores: Any, masks: Any, values: Any) -> float:
    """How well scores predict the queries' values after training on subsets of the data.

    The prediction for a subset is the sum of the scores of the samples that it leaves out. The
    result is Spearman's correlation of that with the measured value, averaged over the queries. A
    query whose predictions or values are all equal counts as 0.

    Args:
        scores: (Q, N), as `Influence.scores` gives them.
        masks: (S, N), true or 1 for the samples that each subset keeps.
        values: (S, Q), each query's value after training on each subset.
    """
    scores, masks, values = (
        np.asarray(to_numpy(x) if is_array_api_obj(x) else x, np.float64)
        for x in (scores, masks, values)
    )
    is_flat = scores.ndim == masks.ndim == 2 and scores.size > 0
    if not is_flat or (masks.shape[1], values.shape) != (
        scores.shape[1],
        (len(masks), len(scores)),
    ):
        raise InvalidArgument(
            f"lds takes scores (Q, N), masks (S, N) and values (S, Q), not {scores.shape}, "
            f"{masks.shape} and {values.shape}."
        )
    if len(masks) < 2 or not np.isin(masks, (0, 1)).all():
        raise InvalidArgument("masks must hold only 0 and 1, for two subsets or more.")
    if not (np.isfinite(scores).all() and np.isfinite(values).all()):
        raise InvalidArgument("The scores or the values hold NaN or infinity.")
    from scipy.stats import rankdata  # Late, as it takes a second.

    middle = (len(masks) + 1) / 2
    predicted, measured = (rankdata(x, axis=0) - middle for x in ((1 - masks) @ scores.T, values))
    lengths = np.linalg.norm(predicted, axis=0) * np.linalg.norm(measured, axis=0)
    return float(((predicted * measured).sum(0) / np.where(lengths > 0, lengths, 1)).mean())
