"""Builds HTML in which every string is text, unless it was built here."""

import html
from collections.abc import Collection, Iterable, Sequence


class Html(str):
    """Markup, which `tag` takes as it is."""


def escaped(value: object) -> str:
    """Control characters, and marks that reverse the direction of text, show as escapes."""
    if isinstance(value, Html):
        return value
    text = str(value)
    if not text.isprintable():
        text = "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)
    return html.escape(text)


def joined(parts: Iterable[object]) -> Html:
    return Html("".join(map(escaped, parts)))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`tag("p.note", "a < b")` is `<p class="note">a &lt; b</p>`. In attributes, `_` is `-`."""
    name, *classes = name.split(".")
    named = ({"class": " ".join(classes)} if classes else {}) | attributes
    pairs = "".join(f' {key.replace("_", "-")}="{escaped(value)}"' for key, value in named.items())
    closing = "" if name in ("img", "meta", "link") else f"</{name}>"
    return Html(f"<{name}{pairs}>{joined(children)}{closing}")


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    right: Collection[int] = (),
    optional: Collection[int] = (),
) -> Html:
    """`right` lists the columns to align right, and `optional` those to leave out if empty."""
    shown = [i for i in range(len(header)) if i not in optional or any(row[i] for row in rows)]

    def line(cell: str, values: Sequence[object]) -> Html:
        return tag("tr", *(tag(f"{cell}.number" if i in right else cell, values[i]) for i in shown))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div.scroll", tag("table", tag("thead", line("th", header)), body))


def section(title: str, note: str, *content: object) -> Html:
    return tag("section", tag("h2", title), tag("p.note", note) if note else "", *content)


def figure(value: float) -> str:
    """Return a number to four significant digits, or whole if it has more before the point."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"
