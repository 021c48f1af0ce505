"""The figure of a monitor's history."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def plot_history(history: Sequence[Mapping[str, float]]) -> Any:
    """One panel for each figure. The threshold is drawn with the sharpness that it bounds."""
    from matplotlib.figure import Figure

    def series(name: str) -> list[float]:
        values = (row.get(name, math.nan) for row in history)
        return [value if math.isfinite(value) else math.nan for value in values]

    names = ["sharpness", "preconditioned_sharpness", "trace", "noise_scale"]
    names = [name for name in names if any(name in row for row in history)]
    is_plain = all(row.get("preconditioned_sharpness") == row["sharpness"] for row in history)
    bounded = "sharpness" if is_plain else "preconditioned_sharpness"
    names = [name for name in names if not (is_plain and name == "preconditioned_sharpness")]
    figure = Figure((0.5 + 3.7 * len(names), 3.3), dpi=130, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        values, title = series(name), name.replace("_", " ").capitalize()
        axes.plot(series("step"), values, marker=".", label="Measured")
        if name == bounded:
            axes.plot(series("step"), series("threshold"), "k--", label="Stability threshold")
            axes.legend(frameon=False)
            values = values + series("threshold")
        finite = [value for value in values if not math.isnan(value)]
        is_wide = bool(finite) and 0 < 20 * min(finite) < max(finite)
        axes.set(xlabel="Step", title=title, yscale="log" if is_wide else "linear")
    return figure
