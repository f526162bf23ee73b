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


def _wrong_blocks(heatmap: Heatmap) -> str:
    """SVG that holds only numbers. A loop in the template would escape each one, which is slow."""
    rows, columns = (list(map(_span, pairwise(edges))) for edges in (heatmap.row_edges, heatmap.column_edges))
    return "".join(
        f'<rect x="{x}.04" y="{y}.04" width=".92" height=".92" opacity="{0.4 + 0.6 * error**0.5:.2f}">'
        f"<title>row {rows[y]}, column {columns[x]}: {error:.1%} off</title></rect>"
        for y, row in enumerate(heatmap.errors)
        for x, error in enumerate(row)
        if error
    )


def _span(edges: tuple[int, int]) -> str:
    return f"{edges[0]:d}" if edges[1] - edges[0] == 1 else f"{edges[0]:d} to {edges[1] - 1:d}"
