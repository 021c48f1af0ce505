"""The tables of the page."""

import re
from collections.abc import Callable, Sequence

from camber.report.charts import Axis
from camber.report.findings import Extremes, Layer, Sample
from camber.report.markup import Content, Markup, tag
from camber.report.wording import number, outcome

_SHOWN_CHARACTERS = 240
LAYER_COLUMNS = {
    "parameters": "Parameters",
    "curvature": "Curvature",
    "noise": "Noise",
    "gradient": "Gradient",
    "noise_scale": "Noise scale",
    "top_share": "Top eigenvector",
}


def typeset(value: float | None, digits: int = 3) -> str:
    return number(value, digits).replace("-", "−")


def _table(headings: Sequence[Content], rows: Content, **attributes: object) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading, scope="col") for heading in headings)))
    return tag("table", head, tag("tbody", rows), **attributes)


def _bar(percent: float) -> Markup:
    return tag("span", tag("i", style=f"width:{max(0.0, percent):.1f}%"), class_="bar")


def eigenvalue_table(title: str, extremes: Extremes, scale: float) -> Markup:
    """The values, with bars that are full at `scale`."""
    pairs = zip(extremes.values, extremes.residuals, strict=True)
    rows = [
        tag(
            "tr",
            tag("td", str(place)),
            tag("td", _bar(100 * abs(value) / (scale or 1)), class_="negative" * (value < 0)),
            tag("td", typeset(value, 5)),
            tag("td", typeset(residual, 2), class_="quiet"),
        )
        for place, (value, residual) in enumerate(pairs, 1)
    ]
    status = tag("span", outcome(extremes), class_="quiet" if extremes.converged else "alert")
    table = _table(["#", "", "Eigenvalue", "Residual"], rows, class_="eigenvalues")
    return tag("div", tag("h3", title, " ", status), table)


def layer_table(layers: Sequence[Layer]) -> Markup:
    cells = [_layer_cells(layers, column) for column in LAYER_COLUMNS]
    rows = [
        tag("tr", _name_cell(layer.name, place), (cell(layer) for cell in cells))
        for place, layer in enumerate(layers)
    ]
    headings = [tag("button", text) for text in ("Layer", *LAYER_COLUMNS.values())]
    return tag("div", _table(headings, rows, id="layer-table"), class_="scroll", tabindex=0)


def _name_cell(name: str, place: int) -> Markup:
    """It may break after a dot or an underscore, and sorts by the model's order."""
    words = re.split(r"(?<=[._])", name)
    return tag("td", ((word, tag("wbr")) for word in words), data_value=-place)


def _layer_cells(layers: Sequence[Layer], column: str) -> Callable[[Layer], Markup]:
    values = [getattr(layer, column) or 0 for layer in layers]
    # Rounding errors, as of a gradient that is zero by symmetry, must not flatten the rest.
    axis = Axis.around((value for value in values if value > 1e-8 * max(values)), log=True)

    def cell(layer: Layer) -> Markup:
        value = getattr(layer, column)
        if value is None:
            return tag("td", "n/a", class_="quiet")
        if column == "parameters":
            return tag("td", f"{value:,}", data_value=value)
        if column == "top_share":
            return tag("td", f"{value:.1%}", _bar(100 * value), data_value=value)
        return tag("td", typeset(value), _bar(axis.percent(value)), data_value=value)

    return cell


def sample_table(samples: Sequence[Sample]) -> Markup:
    rows = []
    for sample in samples:
        preview, text = sample.preview, sample.preview.text
        if len(text) > _SHOWN_CHARACTERS:
            text = text[:_SHOWN_CHARACTERS] + "…"
        source = f"data:image/png;base64,{preview.image}"
        picture = tag("img", src=source, alt="") if preview.image else ""
        words = tag("div", tag("b", preview.name), tag("span", text, dir="auto"))
        bar = _bar(100 * sample.gradient_norm / (samples[0].gradient_norm or 1))
        rows.append(
            tag(
                "tr",
                tag("td", tag("div", picture, words, class_="sample")),
                tag("td", bar),
                tag("td", typeset(sample.gradient_norm)),
                tag("td", typeset(sample.loss)),
            )
        )
    return _table(["Sample", "", "Gradient", "Loss"], rows, class_="samples")
