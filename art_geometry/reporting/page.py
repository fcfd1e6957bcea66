"""A report or a curve as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING

from art_geometry.reporting import plots
from art_geometry.reporting.tables import Table, tag

if TYPE_CHECKING:
    from art_geometry.reporting.report import Report

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; color: #1c2128 }
h3 { font-size: 1.5rem; margin-bottom: 0; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse; margin: 1.2rem 0; font-variant-numeric: tabular-nums;
  display: block; overflow: auto }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #d8dee4 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.warning { background: #fff4d6; border-left: 4px solid #c98a00; padding: .6rem .9rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)); gap: 1rem }
figure { margin: 0; font-size: .85rem; overflow-wrap: anywhere } img { max-width: 100% }
</style>"""


def page(reports: list[Report], overview: str) -> str:
    # Of a curve, the radius that best shows the model: the first to halve its accuracy.
    detail = next((r for r in reports if r.robust_accuracy <= r.clean_accuracy / 2), reports[-1])
    parts = [_HEAD, tag("title", f"Robustness of {detail.name}"), overview]
    if len(reports) > 1:
        parts += [_image(plots.curves([reports]), "Robust accuracy by radius")]
        parts += [tag("h2", f"At {detail._threat()}"), *(table.html() for table in detail._tables())]
    else:
        parts += [_image(plots.bars(reports), "Clean and robust accuracy")]
    if len(detail.gallery):
        legend = "The change of each feature." if detail.x_adv.ndim == 2 else "Input, example, magnified difference."
        cells = "".join(_example(detail, position) for position in range(len(detail.gallery)))
        parts += [tag("h2", "Examples"), tag("p", legend), f'<div class="grid">{cells}</div>']
    settings = [[key.replace("_", " "), str(value)] for key, value in detail.settings.items() if value is not None]
    parts += [
        tag("h2", "Settings and versions"),
        Table(["Name", "Value"], [*settings, *detail.versions.items()]).html(),
    ]
    return "\n".join([*parts, "</html>"])


def _example(report: Report, position: int) -> str:
    point = report.gallery[position]
    true, given = (report.class_names[c] for c in (report.labels[point], report.gallery_predictions[position]))
    image = _image(plots.example(report.gallery_inputs[position], report.x_adv[point]), "An adversarial example")
    caption = tag("figcaption", f"Point {point}: {true} \N{RIGHTWARDS ARROW} {given}, by {report.broken_by[point]}")
    return f"<figure>{image}{caption}</figure>"


def _image(figure: plots.NotebookFigure, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(figure._repr_png_()).decode()}">'
