"""The findings as one HTML file that needs no network, and as a few lines for the terminal."""

from collections.abc import Iterator, Sequence

from camber.report.findings import Preview
from camber.report.influence.findings import Attribution, Query, Scored, Token
from camber.report.markup import Content, Markup, document, section, tag
from camber.report.tables import typeset
from camber.report.wording import counted, number, printable

_CURVATURES = {
    "ekfac": "EKFAC",
    "kfac": "KFAC",
    "diagonal": "the GGN's diagonal",
    "exact": "the exact GGN",
    "none": "no curvature",
}
_FEW_QUERIES, _PRINTED_QUERIES, _PRINTED_CHARACTERS = 3, 5, 64
_FULL_SHADE = 60  # In percent. Text stays legible on it.


def page(found: Attribution) -> str:
    content = [_header(found), _queries(found), _suspects(found), _footer(found)]
    styles = ["page.css", "influence/page.css"]
    return document(f"{found.title} · influence", content, styles, "influence/page.js")


def _facts(found: Attribution) -> list[str]:
    queries = f"{len(found.queries):,} {'query' if len(found.queries) == 1 else 'queries'}"
    sizes = counted(found.parameters, "parameter"), counted(found.samples, "training sample")
    return [found.model, *sizes, queries, _CURVATURES[found.curvature]]


def _header(found: Attribution) -> Markup:
    return tag(
        "header",
        tag("p", "Influence", class_="kicker"),
        tag("h1", found.title),
        tag("p", " · ".join(_facts(found)), class_="quiet"),
        (tag("p", note, class_="notice") for note in found.notes),
    )


def _queries(found: Attribution) -> Markup:
    reading = (
        "A score is the estimated change in the query's loss if that sample were left out of "
        "training. So a positive one marks a sample that helps, and a negative one a sample that "
        "harms. Scores far above the loss itself still rank the samples, but predict no size."
    )
    if any(sample.tokens for sample in found.suspects):
        reading += (
            " Each token is shaded by its share of the score, relative to the strongest of its "
            "list: blue helps and orange harms. Point at one for its value."
        )
    hint = "Filter the queries"
    search = tag("input", type="search", id="filter", placeholder=hint, aria_label=hint)
    return section(
        "queries",
        "The samples behind each query",
        reading,
        tag("a", "Skip to the samples most likely to be mislabelled", href="#suspects"),
        search if len(found.queries) > _FEW_QUERIES else "",
        map(_query, found.queries),
    )


def _query(query: Query) -> Markup:
    both = [*query.helpful, *query.harmful]
    columns = (
        tag("div", tag("h3", title), _list(samples, both), class_=kind)
        for title, kind, samples in (
            ("Most helpful", "helpful", query.helpful),
            ("Most harmful", "harmful", query.harmful),
        )
    )
    asked = _preview(query.preview, f"Query, {query.preview.name}")
    return tag("article", tag("div", asked, class_="query"), tag("div", columns, class_="pair"))


def _suspects(found: Attribution) -> Markup:
    return section(
        "suspects",
        "Most likely to be mislabelled",
        "Self-influence is how much a sample's own loss would rise without it. It is large where "
        "no other sample supports the label, which is then often wrong, or else rare. The median "
        f"is {typeset(found.median_self_influence)}.",
        _list(found.suspects, found.suspects),
    )


def _list(samples: Sequence[Scored], peers: Sequence[Scored]) -> Markup:
    """Bars are relative to the longest among the `peers`."""
    if not samples:
        return tag("p", "No sample has such a score.", class_="quiet")
    longest = max(abs(sample.score) for sample in peers)
    deepest = max((abs(t.score) for s in samples for t in _joined(s.tokens or [])), default=0)

    def row(sample: Scored) -> Markup:
        fill = tag("i", style=f"width:{100 * abs(sample.score) / longest:.1f}%")
        score = tag("div", typeset(sample.score), tag("span", fill, class_="bar"), class_="score")
        shaded = [_token(token, deepest) for token in _joined(sample.tokens or [])]
        return tag("li", _preview(sample.preview, sample.preview.name, shaded), score)

    return tag("ol", map(row, samples))


def _joined(tokens: Sequence[Token]) -> list[Token]:
    """A token without characters of its own, as a part of one has, joins the token before it."""
    found: list[Token] = []
    for token in tokens:
        if found and not (token.text and found[-1].text):
            token = Token(found[-1].text + token.text, found.pop().score + token.score)
        found.append(token)
    return found


def _token(token: Token, deepest: float) -> Markup:
    shade = f"--shade:{_FULL_SHADE * abs(token.score) / (deepest or 1):.0f}%"
    kind = "harms" if token.score < 0 else None
    return tag("mark", token.text, class_=kind, style=shade, title=typeset(token.score))


def _preview(preview: Preview, name: str, text: Content | None = None) -> Markup:
    picture = tag("img", src=f"data:image/png;base64,{preview.image}", alt="")
    words = tag("div", tag("b", name), tag("p", text or preview.text, dir="auto"))
    return tag("div", picture if preview.image else "", words, class_="sample")


def _footer(found: Attribution) -> Markup:
    facts = [f"camber {found.camber}"]
    if found.curvature != "none":
        relative = "a tenth of each block's mean eigenvalue"
        facts.append(f"damping {relative if found.damping is None else typeset(found.damping)}")
    if found.rank is not None:
        facts.append(f"queries of rank {found.rank}")
    facts += [f"seed {found.seed}", counted(found.ranks, "rank")]
    return tag("footer", tag("p", " · ".join([*facts, f"{found.seconds:,.0f} s"])), class_="quiet")


def summary(found: Attribution) -> str:
    return "\n".join(_lines(found))


def _lines(found: Attribution) -> Iterator[str]:
    def short(preview: Preview) -> str:
        text = printable(f"{preview.name}: {preview.text}" if preview.text else preview.name)
        return text if len(text) <= _PRINTED_CHARACTERS else text[: _PRINTED_CHARACTERS - 1] + "…"

    def line(label: str, sample: Scored) -> str:
        return f"  {label:<8}{number(sample.score):>10}  {short(sample.preview)}"

    yield printable(found.title)
    yield ", ".join(_facts(found))
    for query in found.queries[:_PRINTED_QUERIES]:
        yield f"\nQuery, {short(query.preview)}"
        yield from (line("helps", sample) for sample in query.helpful[:1])
        yield from (line("harms", sample) for sample in query.harmful[:1])
    if (more := len(found.queries) - _PRINTED_QUERIES) > 0:
        yield f"\nThe page has {more:,} more."
    yield "\nMost likely to be mislabelled"
    yield from (line("", sample) for sample in found.suspects[:3])
    yield from (f"\nNote: {printable(note)}" for note in found.notes)
