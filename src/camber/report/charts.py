"""Charts as inline SVG. Positions are percentages, so text keeps its size at any page width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from camber.report.markup import Content, Markup, tag

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """An interval. On a logarithmic axis its ends are exponents of ten."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    @classmethod
    def around(cls, values: Iterable[float], *, log: bool = False) -> "Axis":
        """Covers the values, with a margin. A logarithmic axis covers the positive ones."""
        spots = [math.log10(v) for v in values if v > 0] if log else list(values)
        low, high = min(spots, default=0.0), max(spots, default=0.0)
        if log:
            return cls(math.ceil(low - 1.15), math.floor(high + 1), log=True)
        margin = max(0.05 * (high - low), 1e-5 * abs(high)) or 1.0
        return cls(low - margin, high + margin)

    def percent(self, value: float) -> float:
        if self.log:
            value = math.log10(value) if value > 0 else self.low
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Percentages and their labels."""
        locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=self.log or self.integer)
        spots = [s for s in locator.tick_values(self.low, self.high) if self.low <= s <= self.high]
        values = [10.0 ** round(spot) if self.log else float(spot) for spot in spots]
        return [(self.percent(value), _label(value)) for value in values]


def _label(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e5:
        mantissa, exponent = f"{value:.8e}".split("e")
        return f"{float(mantissa):.9g}e{int(exponent)}".replace("-", "−")
    return f"{value + 0.0:.9g}".replace("-", "−")


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis

    def line(self, points: Sequence[Point], style: str) -> Markup:
        path = " ".join(f"{self.x.percent(x)},{100 - self.y.percent(y):.2f}" for x, y in points)
        shape = tag("polyline", points=path, class_=style)
        return tag("svg", shape, viewBox="0 0 100 100", preserveAspectRatio="none")

    def dot(self, x: float, y: float, hint: str) -> Markup:
        place = {"cx": f"{self.x.percent(x)}%", "cy": f"{100 - self.y.percent(y):.2f}%"}
        return tag("circle", tag("title", hint), r=3.5, **place)

    def column(self, x: float, y: float, hint: str) -> Markup:
        """A bar of unit width that stands on the lower edge."""
        left, right, height = self.x.percent(x - 0.5), self.x.percent(x + 0.5), self.y.percent(y)
        size = {"width": f"{right - left:.2f}%", "height": f"{height}%"}
        return tag("rect", tag("title", hint), x=f"{left}%", y=f"{100 - height:.2f}%", **size)

    def marker(self, x: float, hint: str) -> Markup:
        """A short stroke at the upper edge."""
        at = f"{self.x.percent(x)}%"
        return tag("line", tag("title", hint), x1=at, x2=at, y1=0, y2=14, class_="marker")

    def draw(self, marks: Content, *, title: str, x_label: str, legend: Content = ()) -> Markup:
        scales = []
        for percent, label in self.y.ticks():
            at = f"{100 - percent:.2f}%"
            scales.append(tag("line", x1=0, x2="100%", y1=at, y2=at, class_="grid"))
            scales.append(tag("text", label, x=-8, y=at, dy=4, text_anchor="end"))
        for percent, label in self.x.ticks():
            at = f"{percent}%"
            scales.append(tag("line", x1=at, x2=at, y1=0, y2="100%", class_="grid"))
            scales.append(tag("text", label, x=at, y="100%", dy=17, text_anchor="middle"))
        return tag(
            "figure",
            tag("figcaption", tag("b", title), tag("span", legend)),
            tag("div", tag("svg", scales, marks, role="img", aria_label=title), class_="plot"),
            tag("div", x_label, class_="x-label"),
        )


def key(style: str, label: str) -> Markup:
    """An entry of a legend."""
    return tag("span", label, class_=f"key {style}")
