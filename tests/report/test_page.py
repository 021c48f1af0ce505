"""The page, as headless Chromium lays it out."""

from dataclasses import replace

import pytest

from camber.report.findings import Preview
from camber.report.page import page
from tests.report.browser import AWKWARD, inspect
from tests.report.problems import deep_objective, report_on

# The page is untouched. It is loaded into frames, as Chromium has no window as narrow as a phone.
HARNESS = """<meta charset="utf-8"><pre id="found"></pre>%s<script>
const inspect = (frame) => {
  const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const texts = (query) => all(query).map((element) => element.textContent);
  const names = () => texts("#layer-table tbody tr:not([hidden]) td:first-child");
  const box = (element) => element.getBoundingClientRect();
  const found = {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    height: page.documentElement.scrollHeight,
    title: page.title,
    heading: texts("h1")[0],
    cards: texts("#overview strong"),
    sections: all("section:has(.reading)").map((section) => section.id),
    notes: texts("header .notice"),
    samples: texts(".sample b, .sample span"),
    scripts: page.scripts.length,
    addresses: all("[src], [href]").map((e) => e.getAttribute("src") ?? e.getAttribute("href")),
    charts: all(".plot > svg").map((chart) => [box(chart).width, box(chart).height]),
    labelsOutside: all("text").filter((t) => box(t).left < 0 || box(t).right > frame.width).length,
    layers: names(),
  };
  all("#layer-table button")[2].click();
  found.sorted = names();
  const filter = page.getElementById("filter");
  filter.value = "BLOCKS.29";
  filter.dispatchEvent(new Event("input"));
  return { ...found, filtered: names() };
};
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  document.getElementById("found").textContent = JSON.stringify(frames.map(inspect));
};
</script>"""


@pytest.fixture(scope="module")
def report():
    """300 layers, and markup wherever the user's words go."""
    short = report_on(deep_objective(3))
    layers = [
        replace(short.layers[0], name=f"blocks.{i}.projection", curvature=1.0 + i * 7 % 300)
        for i in range(300)
    ]
    layers[0] = replace(layers[0], name=AWKWARD)
    samples = [replace(short.top_samples[0], preview=Preview(AWKWARD, AWKWARD[:99]))]
    return replace(short, title=AWKWARD, notes=[AWKWARD], layers=layers, top_samples=samples)


@pytest.fixture(scope="module")
def views(report, tmp_path_factory):
    return inspect(page(report), HARNESS, tmp_path_factory.mktemp("page"))


def test_every_part_is_there_with_how_to_read_it(views, report):
    for view in views:
        assert view["sections"] == [
            "overview",
            "eigenvalues",
            "density",
            "slices",
            "layers",
            "samples",
        ]
        shown = [float(card.replace("−", "-")) for card in view["cards"]]
        ends = [report.largest.values[0], report.smallest.values[0]]
        assert shown == pytest.approx([*ends, report.trace.value, 2 / ends[0]], rel=5e-3)


def test_it_fits_wide_and_narrow_screens(views):
    for view in views:
        assert view["overflow"] == view["labelsOutside"] == 0
        assert view["height"] < 6000
        assert len(view["charts"]) == 5
        assert all(width > 200 and height > 120 for width, height in view["charts"])


def test_the_users_words_stay_text(views):
    view = views[0]
    assert view["heading"] == view["notes"][0] == view["layers"][0] == AWKWARD
    assert view["samples"] == [AWKWARD, AWKWARD[:99]]
    assert view["title"].startswith(AWKWARD)
    assert view["scripts"] == 1
    assert all(address.startswith("data:") for address in view["addresses"])


def test_layers_sort_and_filter(views, report):
    view = views[0]
    assert view["layers"] == [layer.name for layer in report.layers]
    assert view["sorted"] == [x.name for x in sorted(report.layers, key=lambda x: -x.curvature)]
    assert set(view["filtered"]) == {f"blocks.{i}.projection" for i in (29, *range(290, 300))}
