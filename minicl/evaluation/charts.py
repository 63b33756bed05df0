"""The line chart of the report and of the figure, and the templates that draw them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .text import format_cell, format_setting, printable, shorten

Line = list[tuple[float, float, float]]  # each point's x, its y, and the spread of its y


@dataclass
class Chart:
    title: str
    lines: dict[int, Line]  # by the number of their style
    last: int  # x runs from 1 to `last`
    top: float = 100  # y runs from 0 to `top`
    level: float | None = None  # of a dashed line
    unit: str = "Stage"

    def x(self, value: float) -> float:
        """Return the position in a drawing of 300 by 220."""
        return 50 + 226 * ((value - 1) / (self.last - 1) if self.last > 1 else 0.5)

    def y(self, value: float) -> float:
        return 184 - 156 * min(max(value / self.top, 0), 1)


def finalize(value: Any) -> Any:
    """Show the control characters of a user's text, which escaping for HTML would let through."""
    if type(value) is str:  # the subclass Markup is the templates' own output
        return printable(value.replace("\r\n", "\n"), keep="\t\n")
    return round(value, 2) if isinstance(value, float) else value


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {"cell": format_cell, "setting": format_setting, "shorten": shorten}
templates.globals["zip"] = zip
