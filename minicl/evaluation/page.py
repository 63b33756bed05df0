"""The style sheet of the HTML report, and its building blocks."""

from collections.abc import Iterable, Sequence

from .charts import escape

MOST_OPEN = 4  # with more tasks, only the first one's details are open
HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2433; background: white; max-width: 1060px;
  margin: 36px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { margin: 0 }
h2 { font-size: 19px; margin: 36px 0 0; padding-top: 18px; border-top: 1px solid #e3e6ec }
p, small, th, dt { color: #667085 }
p { margin: 2px 0 14px }
small { display: block; font-weight: normal }
svg { max-width: 100% }
figure { margin: 0; min-width: 0; break-inside: avoid }
figure svg { width: 100% }
figcaption { font-size: 13px; font-weight: 600; white-space: nowrap; overflow: hidden;
  text-overflow: ellipsis }
.cards { display: flex; flex-wrap: wrap; gap: 12px }
.cards b { font-size: 26px }
.cards div { flex: 1 1 180px; background: #f4f6f9; border-radius: 8px; padding: 10px 16px }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(230px, 1fr));
  gap: 14px 22px }
table { width: 100%; border-collapse: collapse; table-layout: fixed; font-size: 13px;
  margin: 6px 0 14px }
th, td { text-align: left; vertical-align: top; padding: 5px 10px 5px 0;
  border-bottom: 1px solid #e3e6ec }
td { white-space: pre-wrap; unicode-bidi: plaintext }
details th:first-child { width: 48% }
details th:last-child { width: 7% }
ul { font-size: 13px; padding-left: 18px }
summary { cursor: pointer; padding: 3px 0 }
summary small { display: inline }
dl { columns: 300px; column-gap: 40px; font-size: 13px }
dd { margin: 0; text-align: right }
dt { flex: none; max-width: 68% }
dl div { display: flex; justify-content: space-between; gap: 16px; padding: 2px 0;
  break-inside: avoid }
</style>"""


def section(title: str, explanation: str, body: str) -> str:
    return f"<h2>{title}</h2><p>{explanation}</p>{body}\n" if body else ""


def panels(charts: Iterable[tuple[str, str]]) -> str:
    figures = ""
    for name, chart in charts:
        caption = f'<figcaption title="{escape(name)}">{escape(name)}</figcaption>'
        figures += f"<figure>{caption}{chart}</figure>"
    return f'<div class="panels">{figures}</div>' if figures else ""


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["".join(f"<th>{name}</th>" for name in head)]
    for row in rows:
        lines.append("".join(f"<td>{escape(cell)}</td>" for cell in row))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def collapsible(parts: Sequence[tuple[str, str, str]]) -> str:
    """Format (task, note, HTML) triples, each of which opens with a click."""
    text = ""
    for index, (task, note, body) in enumerate(parts):
        tag = "<details open>" if len(parts) <= MOST_OPEN or index == 0 else "<details>"
        text += f"{tag}<summary>{escape(task)} <small>{note}</small></summary>{body}</details>"
    return text
