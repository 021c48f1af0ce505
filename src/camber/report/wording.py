"""Numbers and phrases that the page and the terminal share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `camber --help` loads this module, and need not wait for NumPy
    from camber.report.findings import Extremes, Report


def number(value: float | None, digits: int = 3) -> str:
    """Significant digits, with an exponent only for very large and very small values."""
    if value is None:
        return "n/a"
    if value == 0 or not math.isfinite(value):
        return f"{value + 0.0:g}"
    if not 1e-3 <= abs(value) < 1e6:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa}e{int(exponent)}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def outcome(extremes: Extremes) -> str:
    products = counted(extremes.matvecs, "product")
    if extremes.converged:
        return f"converged in {products}"
    return f"not converged in {products}: the true values may lie further out"


def trace_error(report: Report) -> str:
    return f"± {number(report.trace.stderr, 2)}" if report.trace.stderr else "(exact)"


def curvature_method(report: Report) -> str:
    draws = report.curvature_draws
    return "exact" if draws is None else f"estimated from {counted(draws, 'draw')} per sample"


def gaps(report: Report) -> list[tuple[str, str]]:
    """What the table of layers lacks, and why. Parts with the same reason are named together."""
    by_reason: dict[str, list[str]] = {}
    for part, name in (("curvature", "curvature"), ("per_sample", "gradient noise")):
        if part in report.unavailable:
            by_reason.setdefault(report.unavailable[part], []).append(name)
    return [(f"{' and '.join(names)} by layer", reason) for reason, names in by_reason.items()]


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
