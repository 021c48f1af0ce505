"""The report in short, for a terminal."""

import textwrap

import numpy as np

from camber.report.findings import Extremes, Report
from camber.report.wording import (
    counted,
    curvature_method,
    gaps,
    number,
    outcome,
    printable,
    trace_error,
)

_WIDTH, _HEIGHT = 72, 7
_BLOCKS = " ▁▂▃▄▅▆▇█"
_SHOWN_LAYERS = 10


def summary(report: Report) -> str:
    size = f"{counted(report.parameters, 'parameter')}, {counted(report.samples, 'sample')}"
    step = number(report.stable_step) if report.stable_step else "none, as no curvature is positive"
    remarks = [f"Not available: {what}. {reason}" for what, reason in gaps(report)]
    remarks += [f"Note: {note}" for note in report.notes] + [report.credit]
    paragraphs = [
        [printable(report.title), f"{size}, loss {number(report.loss, 4)}"],
        _eigenvalues("Largest", report.largest) + _eigenvalues("Smallest", report.smallest),
        [
            f"Trace: {number(report.trace.value, 4)} {trace_error(report)}",
            f"Largest stable step size: {step}",
        ],
        ["Density of the eigenvalues, on a logarithmic scale", *_density(report)],
        _layers(report),
        *(textwrap.wrap(printable(remark), _WIDTH + 8) for remark in remarks if remark),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _eigenvalues(end: str, extremes: Extremes) -> list[str]:
    pairs = zip(extremes.values, extremes.residuals, strict=True)
    return [
        f"{end} eigenvalues of the Hessian ({outcome(extremes)})",
        *(f"{number(value, 5):>12}   residual {residual:.1e}" for value, residual in pairs),
    ]


def _density(report: Report) -> list[str]:
    grid, heights = report.density.curve(report.parameters)
    logs = np.log([part.max() for part in np.array_split(heights / heights.min(), _WIDTH)])
    eighths = np.round(logs / (logs.max() or 1) * 8 * _HEIGHT).astype(int)
    rows = [
        "".join(_BLOCKS[level] for level in np.clip(eighths - 8 * row, 0, 8)).rstrip()
        for row in reversed(range(_HEIGHT))
    ]
    left, middle, right = (number(float(x)) for x in (grid[0], grid.mean(), grid[-1]))
    third = _WIDTH // 3
    axis = ["─" * _WIDTH, f"{left:<{third}}{middle:^{third}}{right:>{third}}"]
    return [f"  {row}" for row in rows + axis]


def _layers(report: Report) -> list[str]:
    layers, heading = report.layers, "Layers"
    if len(layers) > _SHOWN_LAYERS:
        by_share = "curvature" in report.unavailable
        ranked = sorted(layers, key=lambda x: -(x.top_share if by_share else x.curvature or 0))
        heading = f"The {_SHOWN_LAYERS} most curved of {len(layers)} layers"
        layers = ranked[:_SHOWN_LAYERS]
    if "curvature" not in report.unavailable:
        heading += f" (curvature: trace of the GGN, {curvature_method(report)})"
    rows: list[tuple[str, ...]] = [("", "parameters", "curvature", "gradient", "noise")]
    rows += [
        (printable(x.name), f"{x.parameters:,}", *map(number, (x.curvature, x.gradient, x.noise)))
        for x in layers
    ]
    width = max(len(row[0]) for row in rows)
    return [heading] + [
        f"  {name:<{width}}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows
    ]
