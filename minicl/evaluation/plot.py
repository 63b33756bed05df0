"""An SVG figure for papers: each method's mean score over the tasks, with the spread over seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from ..core.messages import MiniclError
from ..core.utils.files import write_file
from .charts import INK, fraction_along, label, svg
from .compare import configurations, group_by_order
from .matrix import Matrix, mean_of_all
from .text import display_width, shorten
from .traits import group_label

# Okabe and Ito's colour-blind-safe palette. The dashes keep lines distinct in greyscale.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("none", "7 3", "2 3", "9 3 2 3")
LEFT, TOP = 52, 28  # margins
WIDTH, HEIGHT = 300, 210  # of one panel
GAP = 56  # between panels
Curve = list[tuple[int, float, float]]  # stage, mean and standard deviation


def curve_of(matrices: Sequence[Matrix]) -> Curve:
    """Average one matrix per seed into a curve, skipping stages with a missing score."""
    curve = []
    for stage, rows in enumerate(zip(*matrices), 1):
        means = [mean for mean in map(mean_of_all, rows) if mean is not None]
        if len(means) == len(rows):
            spread = stdev(means) if len(means) > 1 else 0.0
            curve.append((stage, fmean(means), spread))
    return curve


def style(number: int) -> str:
    color = COLORS[number % len(COLORS)]
    dashes = DASHES[number % len(DASHES)]
    return f'stroke="{color}" stroke-dasharray="{dashes}" stroke-width="1.8"'


def panel(left: float, title: str, curves: dict[int, Curve]) -> list[str]:
    """Draw one set of axes. The keys of `curves` select the line styles."""
    last = max((stage for curve in curves.values() for stage, _, _ in curve), default=1)

    def x(stage: float) -> float:
        return left + 12 + (WIDTH - 24) * fraction_along(stage, 1, last)

    def y(score: float) -> float:
        return TOP + HEIGHT * (1 - min(max(score, 0), 100) / 100)

    def points(curve: Curve, deviations: int) -> list[str]:
        return [f"{x(at):.1f},{y(mean + deviations * spread):.1f}" for at, mean, spread in curve]

    parts = [
        label(left + WIDTH / 2, 12, title, color=INK),
        label(left + WIDTH / 2, y(0) + 32, "Tasks learned", color=INK),
    ]
    for tick in range(0, 101, 20):
        color = "#e3e6ec" if tick else INK
        parts.append(f'<path d="M{left} {y(tick)}h{WIDTH}" stroke="{color}"/>')
        parts.append(label(left - 6, y(tick), str(tick), "end", INK))
    for stage in range(1, last + 1, 1 + last // 16):
        parts.append(label(x(stage), y(0) + 13, str(stage), color=INK))
    for number, curve in curves.items():
        color = COLORS[number % len(COLORS)]
        band = " ".join(points(curve, 1) + points(curve, -1)[::-1])
        line = " ".join(points(curve, 0))
        parts.append(f'<polygon points="{band}" fill="{color}" fill-opacity="0.15"/>')
        parts.append(f'<polyline points="{line}" fill="none" {style(number)}/>')
        for at, mean, _ in curve:
            parts.append(f'<circle cx="{x(at):.1f}" cy="{y(mean):.1f}" r="2.4" fill="{color}"/>')
    return parts


def figure(panels: Mapping[str, Mapping[str, Sequence[Matrix]]]) -> str:
    """Draw the figure, with bands of one standard deviation.

    `panels[title][method]` holds one score matrix per seed.
    """
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    numbers: dict[str, int] = {}  # so that a method has the same style in every panel
    for index, (title, methods) in enumerate(panels.items()):
        curves = {}
        for name, matrices in methods.items():
            number = numbers.setdefault(name, len(numbers))
            curves[number] = curve_of(matrices)
        parts += panel(LEFT + index * (WIDTH + GAP), title, curves)
    axis = label(0, 0, "Mean score on the tasks learned", color=INK)
    parts.append(f'<g transform="translate(12 {TOP + HEIGHT / 2}) rotate(-90)">{axis}</g>')

    legend_left = LEFT + len(panels) * (WIDTH + GAP) - 36
    names = [shorten(name, 48) for name in numbers]
    for number, name in enumerate(names):
        y = TOP + 6 + 19 * number
        parts.append(f'<path d="M{legend_left} {y}h28" {style(number)}/>')
        parts.append(label(legend_left + 34, y, name, "start", INK))

    width = legend_left + 44 + 7 * max(map(display_width, names), default=0)
    height = TOP + max(HEIGHT + 46, 19 * len(names))
    drawing = svg(width, height, "Mean score by method", parts)
    return drawing.replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ', 1) + "\n"


def write_plot(folders: Sequence[Path], path: Path) -> None:
    """Write the figure of these runs, with a panel for each task order."""
    if path.suffix.lower() != ".svg":
        raise MiniclError(f"--plot writes SVG, so give a name that ends in .svg, not {path.name}.")
    orders, _ = group_by_order(folders)
    groups = configurations(orders)
    panels: dict[str, dict[str, list[Matrix]]] = {}
    for name in orders:
        title = "" if list(orders) == ["order 1"] else name  # a lone unnamed order needs no title
        panels[title] = {}
        for group in groups:
            legend = group_label(group, groups) + ", validation" * (group[0]["split"] == "dev")
            if matrices := [run["matrix"] for run in group if run["order"] == name]:
                panels[title][legend] = matrices
    write_file(path, figure(panels))
