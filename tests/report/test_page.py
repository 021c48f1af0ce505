"""The page, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from camber.report.findings import Preview
from camber.report.page import page
from tests.report.problems import deep_objective, report_on

AWKWARD = (
    '</title></td><script>document.title="ran"</script><img src=x onerror="x"> &amp; \' '
    + "w" * 200
)
WIDTHS = (1280, 360)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
]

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
    browser = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if browser is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Chromium is not on PATH")
    folder = tmp_path_factory.mktemp("page")
    (folder / "report.html").write_text(page(report), "utf-8")
    frames = "".join(f'<iframe src="report.html" width="{width}"></iframe>' for width in WIDTHS)
    (folder / "harness.html").write_text(HARNESS % frames, "utf-8")
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # it does not start as root otherwise
    command = [browser, *flags, (folder / "harness.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return json.loads(html.unescape(re.search(r'id="found">(.*?)</pre>', dom.stdout, re.S)[1]))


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
