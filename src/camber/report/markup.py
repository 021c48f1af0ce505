"""HTML in which every string is text unless it was built here."""

import html
from collections.abc import Iterable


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
