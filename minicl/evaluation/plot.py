"""A figure for a paper: methods side by side over the tasks, with the spread over seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from ..messages import MiniclError
from ..utils.files import write_file
from .charts import INK, label, svg
from .compare import compare, group_by_order, read_results
from .matrix import Matrix, mean_of_all
from .text import display_width, shorten

# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes do it in grey.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
LEFT, TOP, WIDTH, HEIGHT, GAP = 52, 28, 300, 210, 56
Curve = list[tuple[int, float, float]]  # stage, mean and standard deviation


def curve_of(matrices: Sequence[Matrix]) -> Curve:
    curve = []
    for stage, rows in enumerate(zip(*matrices), 1):
        means = [mean for row in rows if (mean := mean_of_all(row)) is not None]
        if len(means) == len(rows):
            curve.append((stage, fmean(means), stdev(means) if means[1:] else 0.0))
    return curve


def style(number: int) -> str:
    return f'stroke="{COLORS[number % len(COLORS)]}" stroke-dasharray="{DASHES[number % len(DASHES)]}" stroke-width="1.8"'


def panel(left: float, title: str, curves: dict[int, Curve]) -> list[str]:
    last = max((stage for curve in curves.values() for stage, _, _ in curve), default=1)

    def x(stage: float) -> float:
        return left + 12 + (WIDTH - 24) * ((stage - 1) / (last - 1) if last > 1 else 0.5)

    def y(score: float) -> float:
        return TOP + HEIGHT * (1 - min(max(score, 0), 100) / 100)

    parts = [
        label(left + WIDTH / 2, 12, title, color=INK),
        label(left + WIDTH / 2, y(0) + 32, "Tasks learned", color=INK),
    ]
    for tick in range(0, 101, 20):
        parts.append(f'<path d="M{left} {y(tick)}h{WIDTH}" stroke="{"#e3e6ec" if tick else INK}"/>')
        parts.append(label(left - 6, y(tick), str(tick), "end", INK))
    parts += [
        label(x(stage), y(0) + 13, str(stage), color=INK)
        for stage in range(1, last + 1, 1 + last // 16)
    ]
    for number, curve in curves.items():
        color = COLORS[number % len(COLORS)]
        upper, middle, lower = (
            [f"{x(at):.1f},{y(mean + side * spread):.1f}" for at, mean, spread in curve]
            for side in (1, 0, -1)
        )
        parts.append(
            f'<polygon points="{" ".join(upper + lower[::-1])}" fill="{color}" fill-opacity="0.15"/>'
        )
        parts.append(f'<polyline points="{" ".join(middle)}" fill="none" {style(number)}/>')
        parts += [
            f'<circle cx="{x(at):.1f}" cy="{y(mean):.1f}" r="2.4" fill="{color}"/>'
            for at, mean, _ in curve
        ]
    return parts


def figure(panels: Mapping[str, Mapping[str, Sequence[Matrix]]]) -> str:
    """`panels[title][method]` holds a score matrix per seed. A band is one standard deviation."""
    parts, numbers = [], dict[str, int]()
    for place, (title, methods) in enumerate(panels.items()):
        curves = {
            numbers.setdefault(name, len(numbers)): curve_of(matrices)
            for name, matrices in methods.items()
        }
        parts += panel(LEFT + place * (WIDTH + GAP), title, curves)
    axis = label(0, 0, "Mean score on the tasks learned", color=INK)
    parts.append(f'<g transform="translate(12 {TOP + HEIGHT / 2}) rotate(-90)">{axis}</g>')
    left, names = LEFT + len(panels) * (WIDTH + GAP) - 36, [shorten(name, 48) for name in numbers]
    for number, name in enumerate(names):
        parts.append(f'<path d="M{left} {TOP + 6 + 19 * number}h28" {style(number)}/>')
        parts.append(label(left + 34, TOP + 6 + 19 * number, name, "start", INK))
    width, height = (
        left + 44 + 7 * max(map(display_width, names)),
        TOP + max(HEIGHT + 46, 19 * len(names)),
    )
    drawing = svg(
        width,
        height,
        "Mean score by method",
        ['<rect width="100%" height="100%" fill="white"/>', *parts],
    )
    return drawing.replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ', 1) + "\n"


def write_plot(folders: Sequence[Path], path: Path) -> None:
    """A panel for each sequence of tasks."""
    if path.suffix.lower() != ".svg":
        raise MiniclError(f"--plot writes SVG, so give a name that ends in .svg, not {path.name}.")
    orders, panels = group_by_order(folders)[0], {}
    for name, members in orders.items():
        panels["" if list(orders) == ["order 1"] else name] = {
            row["label"]: [read_results(Path(run))["matrix"] for run in row["runs"]]
            for row in compare(members)[0]
        }
    write_file(path, figure(panels))
