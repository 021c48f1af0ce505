"""The report as one HTML file that needs no network."""

import numpy as np

from camber.report.charts import Axis, Chart, key
from camber.report.findings import Layer, Report, Slice
from camber.report.markup import Content, Markup, document, section, tag
from camber.report.tables import LAYER_COLUMNS, eigenvalue_table, layer_table, sample_table, typeset
from camber.report.wording import counted, curvature_method, gaps, trace_error

_FEW_LAYERS = 12
_ROUNDING = 1e-5


def page(report: Report) -> str:
    content = [
        _header(report),
        _overview(report),
        tag("div", _eigenvalues(report), _density(report), id="spectrum"),
        *(part(report) for part in (_slices, _layers, _samples, _footer)),
    ]
    return document(f"{report.title} · curvature report", content, ["page.css"], "page.js")


def _missing(what: str, reason: str) -> Markup:
    return tag("p", tag("b", f"Not available: {what}. "), reason, class_="notice")


def _header(report: Report) -> Markup:
    facts = [
        report.model,
        counted(report.parameters, "parameter"),
        counted(report.samples, "sample"),
        f"{report.reduction} loss {typeset(report.loss, 4)}",
        f"gradient norm {typeset(report.gradient_norm)}",
    ]
    return tag(
        "header",
        tag("p", "Curvature report", class_="kicker"),
        tag("h1", report.title),
        tag("p", " · ".join(facts), class_="quiet"),
        (tag("p", note, class_="notice") for note in report.notes),
    )


def _overview(report: Report) -> Markup:
    def card(label: str, value: str, remark: str, reading: str) -> Markup:
        figure = tag("p", tag("strong", value), " ", tag("span", remark, class_="quiet"))
        return tag("div", tag("h3", label), figure, tag("p", reading, class_="reading"))

    top, bottom = report.largest, report.smallest
    if bottom.values[0] + bottom.residuals[0] < -_ROUNDING * abs(top.values[0]):
        verdict = "It is negative: the loss curves down in some direction, so this is no minimum."
    else:
        verdict = "No direction was found in which the loss clearly curves down."
    stability = (
        "Above it, plain gradient descent on all the data diverges, as far as the loss is "
        "quadratic."
        if report.stable_step
        else "No curvature is clearly positive, so it sets no limit."
    )
    top_remark, bottom_remark = (
        f"residual {typeset(end.residuals[0], 1)}" if end.converged else "not converged"
        for end in (top, bottom)
    )
    mean = typeset(report.trace.value / report.parameters)
    total = f"The sum of all eigenvalues, which average {mean}."
    if report.trace.stderr:
        total += " The truth is within twice this error 95% of the time."
    cards = [
        card(
            "Largest eigenvalue λ",
            typeset(top.values[0], 4),
            top_remark,
            "The sharpness: the curvature in the direction where the loss bends up the most.",
        ),
        card("Smallest eigenvalue", typeset(bottom.values[0]), bottom_remark, verdict),
        card("Trace", typeset(report.trace.value, 4), trace_error(report), total),
        card("Largest stable step, 2/λ", typeset(report.stable_step), "a learning rate", stability),
    ]
    return tag("section", cards, id="overview")


def _eigenvalues(report: Report) -> Markup:
    scale = max(abs(report.largest.values[0]), abs(report.smallest.values[0]))
    return section(
        "eigenvalues",
        "Extreme eigenvalues",
        "Each is the Hessian's curvature along one direction. Up to rounding, a true eigenvalue "
        "lies within the residual of it.",
        eigenvalue_table("Largest", report.largest, scale),
        eigenvalue_table("Smallest", report.smallest, scale),
    )


def _density(report: Report) -> Markup:
    grid, heights = report.density.curve(report.parameters)
    found, floor = report.largest.values + report.smallest.values, float(heights.min())
    x = Axis.around([grid[0], grid[-1], *found])
    chart = Chart(x, Axis(np.log10(floor), np.log10(heights.max()) + 0.6, log=True))
    curve = [(grid[0], floor), *zip(grid, heights, strict=True), (grid[-1], floor)]
    return section(
        "density",
        "All eigenvalues",
        "The peak at zero holds the flat directions, bumps to its right the few sharp ones, and "
        "anything well to its left directions that curve down. The curve is smoothed over 1% of "
        f"the range and estimated from {counted(report.density.matvecs, 'product')}, so the "
        "height of a lone bump is rough.",
        chart.draw(
            [chart.line(curve, "area"), [chart.marker(value, typeset(value)) for value in found]],
            title="Density",
            x_label="Eigenvalue",
            legend=key("marker", "extreme eigenvalues"),
        ),
    )


def _slices(report: Report) -> Markup:
    return section(
        "slices",
        "The loss along two directions",
        "Where the dots leave the dashed parabola, the gradient and the Hessian no longer describe "
        "the loss. Compare the horizontal scales: a random direction is usually far flatter.",
        tag(
            "div",
            _slice_chart("Top eigenvector", report.along_top, report.loss),
            _slice_chart("Random direction", report.along_random, report.loss),
            class_="pair",
        ),
    )


def _slice_chart(title: str, line: Slice, loss: float) -> Markup:
    points = [(t, y) for t, y in zip(line.distances, line.losses, strict=True) if y is not None]
    fine = np.linspace(line.distances[0], line.distances[-1], 81)
    model = [(t, loss + line.slope * t + line.curvature * t * t / 2) for t in fine]
    chart = Chart(Axis.around(line.distances), Axis.around(y for _, y in points + model))
    dots = [chart.dot(t, y, f"{typeset(y, 4)} at {typeset(t)}") for t, y in points]
    label = f"Distance (curvature {typeset(line.curvature)})"
    if lost := len(line.losses) - len(points):
        label += f". The loss is not finite at {counted(lost, 'point')}."
    return chart.draw(
        [chart.line(model, "model"), chart.line(points, "measured"), dots],
        title=title,
        x_label=label,
        legend=[key("measured", "loss"), key("model", "quadratic model")],
    )


def _layers(report: Report) -> Markup:
    missing, layers = report.unavailable, report.layers
    method = "" if "curvature" in missing else f" ({curvature_method(report)})"
    content: list[Content] = [_missing(*gap) for gap in gaps(report)]
    if len(layers) > _FEW_LAYERS:
        columns = [
            "top_share" if "curvature" in missing else "curvature",
            "gradient" if "per_sample" in missing else "noise",
        ]
        content.append(tag("div", (_profile(layers, name) for name in columns), class_="pair"))
        hint = f"Filter {len(layers)} layers by name"
        content.append(tag("input", type="search", id="filter", placeholder=hint, aria_label=hint))
    return section(
        "layers",
        "Curvature and gradient noise by layer",
        f"Curvature is the trace of the layer's Gauss-Newton block{method}; the layers that hold "
        "the top eigenvector limit the step size. Gradient is the norm of the mean sample "
        "gradient, and noise the samples' root-mean-square distance from it. In a batch smaller "
        "than the noise scale, (noise / gradient)², noise dominates. Bars are logarithmic, except "
        "for the percentages. Click a heading to sort.",
        content,
        layer_table(layers),
    )


def _profile(layers: list[Layer], column: str) -> Markup:
    values = [getattr(layer, column) for layer in layers]
    y = Axis.around((value for value in values if value > 1e-8 * max(values)), log=True)
    chart = Chart(Axis(0.5, len(layers) + 0.5, integer=True), y)
    bars = [
        chart.column(place, value, f"{layer.name}: {typeset(value)}")
        for place, (layer, value) in enumerate(zip(layers, values, strict=True), 1)
        if y.percent(value) > 0
    ]
    return chart.draw(bars, title=LAYER_COLUMNS[column], x_label="Layer, in the model's order")


def _samples(report: Report) -> Markup:
    reading = "These pull hardest on the parameters, and are often mislabelled, unusual or corrupt."
    if "per_sample" in report.unavailable:
        content = _missing("sample gradients", report.unavailable["per_sample"])
    else:
        reading += f" The median gradient norm is {typeset(report.median_gradient_norm)}."
        content = sample_table(report.top_samples)
    return section("samples", "Samples with the largest gradients", reading, content)


def _footer(report: Report) -> Markup:
    facts = [
        f"camber {report.camber}",
        f"{report.effort} effort",
        f"seed {report.seed}",
        f"{report.dtype} on {report.device}",
        counted(report.ranks, "rank"),
        f"{report.seconds:,.0f} s",
    ]
    return tag("footer", tag("p", " · ".join(facts)), tag("p", report.credit), class_="quiet")
