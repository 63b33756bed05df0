"""Format the figures and tables of docs/results.md."""

from statistics import fmean, stdev


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def with_spread(values: list[float | None]) -> str:
    if None in values:
        return ""
    text = f"{round(fmean(values), 1) + 0:.1f}"  # adding 0 turns -0.0 into 0.0
    if len(values) > 1:
        text += f" ± {stdev(values):.1f}"
    return text


def per_task(rows: list[list[float]]) -> str:
    return ", ".join(f"{fmean(column):.1f}" for column in zip(*rows))
