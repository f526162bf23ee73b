"""A report as one self-contained page."""

from itertools import pairwise

from jinja2 import Environment, PackageLoader

from gradwright.report import text
from gradwright.report.model import Heatmap, Report

_templates = Environment(
    loader=PackageLoader("gradwright.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def to_html(report: Report) -> str:
    anchors: dict[tuple[str | None, str], int] = {}
    for number, finding in enumerate(report.findings, 1):
        for check in (finding.check, *(other.partition(": ")[0] for other in finding.also)):
            anchors.setdefault((finding.op, check), number)
    columns = [check.name for check in report.checks if any(check.name in o.checks for o in report.operators)]
    page = _templates.get_template("page.html").render(
        report=report, text=text, anchors=anchors, columns=columns, wrong_blocks=_wrong_blocks
    )
    return page.encode(errors="backslashreplace").decode()


def _wrong_blocks(heatmap: Heatmap) -> list[tuple[int, int, float, str]]:
    rows, columns = (list(map(_span, pairwise(edges))) for edges in (heatmap.row_edges, heatmap.column_edges))
    cells = ((y, x, error) for y, row in enumerate(heatmap.errors) for x, error in enumerate(row) if error)
    return [
        (x, y, 0.4 + 0.6 * error**0.5, f"row {rows[y]}, column {columns[x]}: {error:.1%} off") for y, x, error in cells
    ]


def _span(edges: tuple[int, int]) -> str:
    return str(edges[0]) if edges[1] - edges[0] == 1 else f"{edges[0]} to {edges[1] - 1}"
