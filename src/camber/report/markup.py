"""HTML in which every string is text unless it was built here."""

import base64
import hashlib
import html
from collections.abc import Iterable
from importlib.resources import files


class Markup(str):
    """HTML that needs no more escaping."""


Content = str | Iterable["Content"]


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape(content.replace("\0", "\ufffd"))
    return "".join(map(_render, content))


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An element. `class_` stands for `class`, `data_x` for `data-x`, and `None` for absent."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("img", "input", "link", "meta", "wbr"):
        return Markup(f"<{name}{pairs}>")
    return Markup(f"<{name}{pairs}>{_render(children)}</{name}>")


def section(name: str, title: str, reading: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p", reading, class_="reading"), content, id=name)


def document(title: str, content: Content, styles: Iterable[str], script: str) -> str:
    """A page that holds these files of the package, and may load and run nothing else."""
    *sheets, code = (
        files("camber.report").joinpath(n).read_text("utf-8") for n in (*styles, script)
    )
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),
        tag("style", Markup("".join(sheets))),
    )
    body = tag("body", tag("main", content), tag("script", Markup(code)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
