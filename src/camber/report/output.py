"""Writes a report's files."""

import io
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from camber.base.errors import CamberError
from camber.report.findings import Report
from camber.report.page import page


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise CamberError(f"Cannot write into {folder}: {cause}. Choose another --out.") from error


def prepare(folder: Path) -> None:
    """Makes the folder and tries it, so that a wrong path fails before the work."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def write(report: Report, folder: Path) -> list[Path]:
    """Writes `report.html`, `report.json` and `density.png` into a prepared folder."""
    return write_page(
        folder, "report", page(report), report, {"density.png": _density_image(report)}
    )


def write_page(
    folder: Path, stem: str, html: str, findings: Any, others: Mapping[str, bytes] | None = None
) -> list[Path]:
    """Writes a page, a dataclass of its findings as JSON, and other files by name."""
    contents = {
        folder / f"{stem}.html": html.encode(errors="replace"),
        folder / f"{stem}.json": json.dumps(asdict(findings), indent=1, allow_nan=False).encode(),
        **{folder / name: content for name, content in (others or {}).items()},
    }
    with _writing(folder):
        for path, content in contents.items():
            path.write_bytes(content)
    return list(contents)


def _density_image(report: Report) -> bytes:
    grid, heights = report.density.curve(report.parameters)
    figure = Figure(figsize=(7.2, 3), dpi=150, layout="constrained")
    ax, file = figure.subplots(), io.BytesIO()
    ax.plot(grid, heights, color="#2563b8", linewidth=1.4)
    ax.fill_between(grid, heights.min(), heights, color="#2563b8", alpha=0.14, linewidth=0)
    found = report.largest.values + report.smallest.values
    ax.scatter(
        found,
        [0.97] * len(found),
        s=80,
        marker="|",
        transform=ax.get_xaxis_transform(),
        color="#b9520c",
        label="extreme eigenvalues",
    )
    ax.set(xlabel="Eigenvalue of the Hessian", ylabel="Density", yscale="log")
    ax.set_ylim(heights.min(), 6 * heights.max())
    ax.spines[["top", "right"]].set_visible(False)
    ax.minorticks_off()
    ax.legend(frameon=False, loc="upper right", bbox_to_anchor=(1, 0.92), handletextpad=0)
    figure.savefig(file, format="png")
    return file.getvalue()
