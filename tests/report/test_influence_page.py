"""The page of `camber influence`, as headless Chromium lays it out."""

import pytest
from PIL import Image

from camber.report.findings import Preview
from camber.report.influence.findings import Attribution, Query, Scored, Token
from camber.report.influence.page import page, summary
from camber.report.subject import thumbnail
from tests.report.browser import AWKWARD, inspect

HARNESS = """<meta charset="utf-8"><pre id="found"></pre>%s<script>
const inspect = (frame) => {
  const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const texts = (query) => all(query).map((element) => element.textContent);
  const found = {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    title: page.title,
    scripts: page.scripts.length,
    addresses: all("[src], [href]").map((e) => e.getAttribute("src") ?? e.getAttribute("href")),
    pictures: all("img").map((picture) => picture.naturalWidth),
    queries: texts(".query p"),
    samples: texts("article:first-of-type li p"),
    scores: texts("article:first-of-type .score"),
    marks: all("article:first-of-type mark").map((mark) => [
      mark.textContent, mark.title, frame.contentWindow.getComputedStyle(mark).backgroundColor,
    ]),
    suspects: texts("#suspects li b"),
  };
  const filter = page.getElementById("filter");
  filter.value = "QUERY 2";
  filter.dispatchEvent(new Event("input"));
  const shown = all(".query p").filter((element) => element.checkVisibility());
  return { ...found, filtered: shown.map((element) => element.textContent) };
};
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  document.getElementById("found").textContent = JSON.stringify(frames.map(inspect));
};
</script>"""


@pytest.fixture(scope="module")
def found():
    tokens = [Token("a", 0), Token(" 猫", 3), Token("", 1), Token(AWKWARD, -2)]
    text = Scored(0, Preview(AWKWARD, "unused"), 2, tokens)
    picture = Scored(1, Preview("1.png", "\x1b[2Jcat", thumbnail(Image.new("L", (8, 8)))), -0.5)
    queries = [Query(0, Preview("line 1", AWKWARD), [text], [picture])]
    queries += [Query(n, Preview("", f"query {n}"), [], []) for n in (1, 2, 3)]
    names = {"title": AWKWARD, "model": "Net", "curvature": "ekfac", "camber": "0"}
    counts = dict.fromkeys(["parameters", "samples", "rank", "seed", "ranks", "seconds"], 2)
    return Attribution(
        queries=queries,
        suspects=[text],
        damping=None,
        median_self_influence=1.0,
        notes=[AWKWARD],
        **names,
        **counts,
    )


@pytest.mark.slow
def test_the_page_in_a_browser(found, tmp_path):
    for view in inspect(page(found), HARNESS, tmp_path):
        assert (view["title"], view["scripts"], view["overflow"]) == (
            f"{AWKWARD} · influence",
            1,
            0,
        )
        assert all(address.startswith(("data:", "#")) for address in view["addresses"])
        assert view["queries"] == [AWKWARD, "query 1", "query 2", "query 3"]
        assert view["samples"] == [f"a 猫{AWKWARD}", "\x1b[2Jcat"]
        assert (view["scores"], view["pictures"]) == (["2.00", "−0.500"], [8])
        assert (view["suspects"], view["filtered"]) == ([AWKWARD], ["query 2"])

        texts, values, colours = zip(*view["marks"], strict=True)
        assert (texts, values) == (("a", " 猫", AWKWARD), ("0", "4.00", "−2.00"))
        none, helps, harms = (
            [float(x) for x in colour[len("color(srgb") : -1].replace("/", "").split()]
            for colour in colours
        )
        assert (none[3], helps[3], harms[3]) == pytest.approx((0, 0.6, 0.3))
        assert helps[2] > helps[0]
        assert harms[0] > harms[2]


def test_the_summary_holds_nothing_that_a_terminal_acts_on(found):
    assert "?[2Jcat" in summary(found)
    assert "\x1b" not in summary(found)
