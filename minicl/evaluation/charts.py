"""Heat maps and line charts as SVG. Each has inline styles, so it also works outside the report."""

import html
import math
from collections.abc import Sequence

from .matrix import Matrix
from .text import display_width, format_number, printable, shorten

BLUE = (28, 84, 168)
GREEN = (10, 112, 92)
GREY = "#667085"
INK = "#1d2433"
Point = tuple[float, float]


def escape(text: str) -> str:
    """Escape the user's text for HTML, keeping its line breaks and tabs."""
    text = text.replace("\r\n", "\n")
    return html.escape("".join(c if c in "\n\t" else printable(c) for c in text))


def svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="12">'
        f"{''.join(parts)}</svg>"
    )


def label(x: float, y: float, text: str, anchor: str = "middle", color: str = GREY) -> str:
    """Draw a line of text, vertically centred on `y`."""
    position = f'x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}"'
    return f'<text {position} fill="{color}">{escape(text)}</text>'


def fraction_along(value: float, first: float, last: float) -> float:
    """Map `first` to 0 and `last` to 1. A range of one point maps to the middle."""
    if last > first:
        return (value - first) / (last - first)
    return 0.5


def tint(color: tuple[int, int, int], strength: float) -> str:
    """Blend from near white at strength 0 to `color` at strength 1."""
    return "#" + "".join(f"{round(246 + (channel - 246) * strength):02x}" for channel in color)


def heat_map(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: Matrix,
    top: float,
    color: tuple[int, int, int],
) -> str:
    """Draw a heat map that is darkest at `top`. Over five columns are numbered, not named."""
    names = [shorten(name, 40) for name in rows]
    left = 16 + 7 * max(map(display_width, names))
    digits = 1 if top > 1 else 2
    if len(columns) <= 5:
        width, height = 112, 38
        headings = [shorten(name, 15 if name.isascii() else 9) for name in columns]
    else:
        width, height = 48, 28
        headings = [str(i + 1) for i in range(len(columns))]

    parts = [label(left + (i + 0.5) * width - 1, 10, text) for i, text in enumerate(headings)]
    for j, (name, row) in enumerate(zip(names, values)):
        y = 24 + j * height
        middle = y + height / 2 - 1
        parts.append(label(left - 10, middle, name, "end", INK))
        for i, (column, value) in enumerate(zip(columns, row)):
            x = left + i * width
            strength = min(max((value or 0) / top, 0), 1)
            text = format_number(value, digits)
            text_color = "white" if strength > 0.7 else INK
            fill = f'fill="{tint(color, strength)}"'
            if value is None:
                fill = 'fill="white" stroke="#eceef2"'
            tooltip = escape(f"{rows[j]} / {column}: {text}")
            parts += [
                f"<g><title>{tooltip}</title>",
                f'<rect x="{x}" y="{y}" width="{width - 2}" height="{height - 2}" rx="3" {fill}/>',
                label(x + width / 2 - 1, middle, text, color=text_color),
                "</g>",
            ]
    return svg(left + width * len(columns), 24 + height * len(rows), title, parts)


def round_up(value: float) -> float:
    """Round up to a convenient upper limit for an axis."""
    if not 1e-9 < value < 1e300:
        return max(value, 1)
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)


def line_chart(
    title: str,
    points: Sequence[Point],
    span: Point,
    top: float,
    *,
    dots: bool = False,
    level: float | None = None,
) -> str:
    """Draw a line with x over `span` and y from 0 to `top`, and a dashed line at `level`."""
    left, right = 40, 226
    upper, lower = 10, 110
    blue = tint(BLUE, 1)
    first, last = span

    def x(value: float) -> float:
        return left + 6 + (right - left - 12) * fraction_along(value, first, last)

    def y(value: float) -> float:
        return lower - (lower - upper) * min(max(value / top, 0), 1)

    def rule(value: float, style: str) -> str:
        return f'<path d="M{left} {y(value):.1f}H{right}" {style}/>'

    parts = []
    for tick in (0, top / 2, top):
        parts += [rule(tick, 'stroke="#e3e6ec"'), label(left - 5, y(tick), f"{tick:.3g}", "end")]
    for tick in sorted({first, (first + last) // 2, last}):
        parts.append(label(x(tick), lower + 14, f"{tick:.0f}"))
    if level is not None:
        parts.append(rule(level, f'stroke="{GREY}" stroke-dasharray="4 3"'))
    path = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in points)
    stroke = f'stroke="{blue}" stroke-width="1.6" stroke-linejoin="round"'
    parts.append(f'<polyline points="{path}" fill="none" {stroke}/>')
    if dots or len(points) == 1:
        for a, b in points:
            parts.append(f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="2.6" fill="{blue}"/>')
    return svg(240, 134, title, parts)
