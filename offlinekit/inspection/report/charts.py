"""What a page is built of: HTML, and small SVG charts.

Every string is text, unless it was built here. Series i of a chart takes the colour of the class
`s<i>`.
"""

import html
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from offlinekit.base.types import Array, FloatArray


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
    shown = list(range(len(header)))
    for column in optional:
        if not any(row[column] for row in rows):
            shown.remove(column)

    def line(cell: str, values: Sequence[object]) -> Html:
        return tag("tr", *(tag(f"{cell}.number" if i in right else cell, values[i]) for i in shown))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div.scroll", tag("table", tag("thead", line("th", header)), body))


def section(title: str, note: str, *content: object) -> Html:
    return tag("section", tag("h2", title), tag("p.note", note) if note else "", *content)


def figure(value: float) -> str:
    """Return a number to four significant digits, or whole if it has more before the point."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


_DOT_GRID = 500


def extent(series: Sequence[Array]) -> tuple[float, float] | None:
    """Return the least and the greatest finite value, if there is one."""
    values = np.concatenate([_finite(each) for each in series])
    return (float(values.min()), float(values.max())) if len(values) else None


def _finite(values: Array) -> FloatArray:
    return np.asarray(values[np.isfinite(values)], np.float64)


def _fractions(values: Array, low: float, high: float) -> FloatArray:
    """Return how far along from `low` to `high` each value lies. Halving avoids an overflow."""
    if high / 2 == low / 2:
        return np.full(len(values), 0.5)
    return (values / 2 - low / 2) / (high / 2 - low / 2)


def legend(names: Sequence[str]) -> Html:
    keys = (tag("span", tag(f"i.s{index}"), name) for index, name in enumerate(names))
    return tag("p.legend", *keys) if len(names) > 1 else Html()


def _svg(kind: str, title: str, width: int, height: int, *shapes: Html, pad: int = 0) -> Html:
    box = f"{-pad} {-pad} {width + 2 * pad} {height + 2 * pad}"
    shape = {"viewBox": box, "preserveAspectRatio": "none"}
    return tag(f"svg.{kind}", *shapes, **shape, role="img", aria_label=title)


def _axis(*labels: str) -> Html:
    return tag("div.axis", *(tag("span", label) for label in labels))


def histogram(title: str, series: Sequence[Array], bins: int = 32) -> Html:
    """Overlay the series, each as shares of its own values, so that a small one still shows."""
    caption, span = tag("figcaption", title, title=title), extent(series)
    if span is None or span[0] == span[1]:
        return _flat(caption, span)
    low, high = span
    finite = [_finite(each) for each in series]
    if high - low < 2 * bins and all((each == np.round(each)).all() for each in finite):
        bins = int(high - low) + 1
    shares = [
        np.histogram(_fractions(each, low, high), bins, (0, 1))[0] / max(1, len(each))
        for each in finite
    ]
    outlines = []
    for index, each in enumerate(shares):
        tops = 100 - np.ceil(98 * each / np.max(shares)).astype(int)
        outline = "M0 100" + "".join(f"V{top}h1" for top in tops.tolist()) + "V100"
        outlines.append(tag(f"path.s{index}", d=outline))
    chart = _svg("bars", title, bins, 100, *outlines)
    return tag("figure", caption, chart, _axis(figure(low), figure(high)))


def line(title: str, values: Array, most_points: int) -> Html:
    """Draw values over their steps. Of many, it draws the extremes of each stretch: spikes stay."""
    caption, span = tag("figcaption", title, title=title), extent([values])
    if span is None or span[0] == span[1]:
        return _flat(caption, span)
    steps = np.flatnonzero(np.isfinite(values))
    heights = np.round(100 - 100 * _fractions(values[steps].astype(np.float64), *span)).astype(int)
    if len(steps) > most_points:
        extremes = []
        for stretch in np.array_split(np.arange(len(steps)), most_points // 2):
            extremes += [stretch[heights[stretch].argmin()], stretch[heights[stretch].argmax()]]
        kept = np.unique(extremes)
        steps, heights = steps[kept], heights[kept]
    points = " ".join(f"{x} {y}" for x, y in zip(steps.tolist(), heights.tolist(), strict=True))
    chart = _svg("line", title, len(values) - 1, 100, tag("path.s1", d=f"M{points}"))
    axis = _axis(f"{figure(span[0])} to {figure(span[1])}")
    return tag("figure", caption, chart, axis)


def _flat(caption: Html, span: tuple[float, float] | None) -> Html:
    text = f"always {figure(span[0])}" if span else "no finite value"
    return tag("figure", caption, tag("div.flat", text))


def box(values: Array, span: tuple[float, float] | None, series: int | None) -> Html:
    """Draw the range, the quartiles and the median, on a scale that other boxes share."""
    finite = _finite(values)
    if span is None or len(finite) == 0:
        return Html()
    marks = np.quantile(_fractions(finite, *span), [0, 0.25, 0.5, 0.75, 1])
    low, first, median, third, high = np.round(200 * marks).astype(int).tolist()
    colour = "plain" if series is None else f"s{series}"
    shape = f"M{low} 7H{first}M{third} 7H{high}M{first} 1H{third}V13H{first}ZM{median} 0V14"
    return _svg("box", "Range and quartiles", 200, 14, tag(f"path.{colour}", d=shape), pad=1)


def scatter(title: str, series: Sequence[Array]) -> Html:
    """Draw sets of finite points, each of shape (count, 2). The first lies on top."""
    spans = [extent([column]) or (0.0, 0.0) for column in np.concatenate(series).T]
    clouds = []
    for index, points in reversed(list(enumerate(series))):
        x, y = (np.round(_DOT_GRID * _fractions(points[:, i], *spans[i])) for i in (0, 1))
        dots = np.unique(np.stack([x, _DOT_GRID - y], axis=1).astype(int), axis=0)
        clouds.append(tag(f"path.s{index}", d="".join(f"M{x} {y}h.1" for x, y in dots.tolist())))
    (left, right), (bottom, top) = (map(figure, span) for span in spans)
    chart = _svg("dots", title, _DOT_GRID, _DOT_GRID, *clouds, pad=10)
    axis = _axis(left, f"upwards: {bottom} to {top}", right)
    return tag("figure", tag("figcaption", title, title=title), chart, axis)
