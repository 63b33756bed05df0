"""Heat maps and line charts as SVG. Each carries its own styling, so that it can be lifted out of the page."""

import html
import math
from collections.abc import Sequence

from .matrix import Matrix
from .text import display_width, format_number, printable, shorten

BLUE, GREEN, GREY, INK = (28, 84, 168), (10, 112, 92), "#667085", "#1d2433"
Point = tuple[float, float]


def escape(text: str) -> str:
    """Users' text as HTML text, with its line breaks and tabs."""
    return html.escape(
        "".join(c if c in "\n\t" else printable(c) for c in text.replace("\r\n", "\n"))
    )


def svg(width: float, height: float, title: str, parts: Sequence[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" role="img" aria-label="{escape(title)}" '
        f'font-family="system-ui, sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def label(x: float, y: float, text: str, anchor: str = "middle", color: str = GREY) -> str:
    """`y` is the middle of the line."""
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}" fill="{color}">{escape(text)}</text>'


def tint(color: tuple[int, int, int], strength: float) -> str:
    return "#" + "".join(f"{round(246 + (channel - 246) * strength):02x}" for channel in color)


def heat_map(
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: Matrix,
    top: float,
    color: tuple[int, int, int],
) -> str:
    """`top` is the value of the darkest cell. Columns are numbered, and named when they are few."""
    names = [shorten(name, 40) for name in rows]
    left = 16 + 7 * max(map(display_width, names))
    named = len(columns) <= 5
    width, height = (112, 38) if named else (48, 28)
    parts = []
    for i, name in enumerate(columns):
        heading = shorten(name, 15 if name.isascii() else 9) if named else str(i + 1)
        parts.append(label(left + (i + 0.5) * width - 1, 10, heading))
    for j, (name, row) in enumerate(zip(names, values)):
        y = 24 + j * height
        parts.append(label(left - 10, y + height / 2 - 1, name, "end", INK))
        for i, (column, value) in enumerate(zip(columns, row)):
            x, strength = left + i * width, min(max((value or 0) / top, 0), 1)
            text = format_number(value, 1 if top > 1 else 2)
            fill = (
                'fill="white" stroke="#eceef2"'
                if value is None
                else f'fill="{tint(color, strength)}"'
            )
            parts += [
                f"<g><title>{escape(f'{rows[j]} / {column}: {text}')}</title>",
                f'<rect x="{x}" y="{y}" width="{width - 2}" height="{height - 2}" rx="3" {fill}/>',
                label(
                    x + width / 2 - 1,
                    y + height / 2 - 1,
                    text,
                    color="white" if strength > 0.7 else INK,
                ),
                "</g>",
            ]
    return svg(left + width * len(columns), 24 + height * len(rows), title, parts)


def round_up(value: float) -> float:
    """A round top for an axis."""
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
    """Draws x over `span` and y from 0 to `top`. `level` is a dashed line to compare with."""
    left, right, upper, lower, blue = 40, 226, 10, 110, tint(BLUE, 1)
    first, last = span

    def x(value: float) -> float:
        return (
            left
            + 6
            + (right - left - 12) * ((value - first) / (last - first) if last > first else 0.5)
        )

    def y(value: float) -> float:
        return lower - (lower - upper) * min(max(value / top, 0), 1)

    def rule(value: float, style: str) -> str:
        return f'<path d="M{left} {y(value):.1f}H{right}" {style}/>'

    parts = []
    for tick in (0, top / 2, top):
        parts += [rule(tick, 'stroke="#e3e6ec"'), label(left - 5, y(tick), f"{tick:.3g}", "end")]
    parts += [
        label(x(tick), lower + 14, f"{tick:.0f}")
        for tick in sorted({first, (first + last) // 2, last})
    ]
    if level is not None:
        parts.append(rule(level, f'stroke="{GREY}" stroke-dasharray="4 3"'))
    path = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in points)
    parts.append(
        f'<polyline points="{path}" fill="none" stroke="{blue}" stroke-width="1.6" stroke-linejoin="round"/>'
    )
    if dots or len(points) == 1:
        parts += [
            f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="2.6" fill="{blue}"/>' for a, b in points
        ]
    return svg(240, 134, title, parts)
