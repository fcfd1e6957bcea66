"""Figures with their intervals, and tables as text or HTML. Users' text is escaped here and nowhere else."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import betaincinv


def interval(successes: int, total: int) -> tuple[float, float]:
    """The exact 95% interval of Clopper and Pearson."""
    low = betaincinv(successes, total - successes + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, total - successes, 0.975) if successes < total else 1.0
    return float(low), float(high)


def with_interval(successes: int, total: int) -> str:
    low, high = interval(successes, total)
    return f"{successes / total:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def norm_name(norm: float) -> str:
    return "L-infinity" if norm == math.inf else f"L{norm:g}"


def tag(name: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{html.escape(text)}</{name}>"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
        )

    def html(self) -> str:
        head = "".join(tag("th", cell) for cell in self.header)
        body = "".join("<tr>" + "".join(tag("td", cell) for cell in row) + "</tr>" for row in self.rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def markdown(self) -> str:
        lines = (self.header, ["---"] * len(self.header), *self.rows)
        return "\n".join(
            "| " + " | ".join(html.escape(c, False).replace("|", "\\|") for c in line) + " |" for line in lines
        )


def printable(text: str) -> str:
    """Control characters in a name would break the table, or drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
