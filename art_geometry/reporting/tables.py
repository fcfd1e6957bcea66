"""Figures with their intervals, and tables as text or HTML. Users' text is escaped here and nowhere else."""

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import betaincinv

_PIXEL_LEVELS = 255
_LATEX_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX_ESCAPES = str.maketrans(
    {special: f"\\{special}" for special in "&%$#_{}"}
    | {special: f"\\text{name}{{}}" for special, name in _LATEX_NAMES.items()}
    | {special: f"{{{special}}}" for special in "[*"}  # after a line break, these would be its options
)


def interval(successes: int, total: int) -> tuple[float, float]:
    """The exact 95% interval of Clopper and Pearson."""
    low = betaincinv(successes, total - successes + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, total - successes, 0.975) if successes < total else 1.0
    return float(low), float(high)


def with_interval(successes: int, total: int) -> str:
    low, high = interval(successes, total)
    return f"{successes / total:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def number_text(value: float, digits: int = 7) -> str:
    """Seven digits are all that a float32 holds."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.15g}"


def radius_text(eps: float) -> str:
    """As it was typed: 8/255 where that is the shorter way to write it."""
    if not _is_short(eps, digits=4) and eps < 1 and _is_short(eps * _PIXEL_LEVELS, digits=3):
        return f"{eps * _PIXEL_LEVELS:.3g}/{_PIXEL_LEVELS}"
    return number_text(eps, digits=4 if eps < 1000 else 7)


def _is_short(value: float, digits: int) -> bool:
    return math.isclose(value, float(f"{value:.{digits}g}"), rel_tol=2e-7)


def norm_name(norm: float) -> str:
    return "L-infinity" if norm == math.inf else f"L{norm:g}"


def tag(name: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{html.escape(encodable(text))}</{name}>"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    of_words: bool = False  # figures line up on the right

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        justify = str.ljust if self.of_words else str.rjust
        return "\n".join(
            "  ".join([line[0].ljust(widths[0]), *map(justify, line[1:], widths[1:], strict=True)]).rstrip()
            for line in lines
        )

    def html(self) -> str:
        head = "".join(tag("th", cell) for cell in self.header)
        body = "".join("<tr>" + "".join(tag("td", cell) for cell in row) + "</tr>" for row in self.rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def markdown(self) -> str:
        lines = (self.header, ["---"] * len(self.header), *self.rows)
        return "\n".join(
            "| " + " | ".join(html.escape(printable(c), False).replace("|", "\\|") for c in line) + " |"
            for line in lines
        )

    def latex(self) -> str:
        head, *body = (
            " & ".join(printable(cell).translate(_LATEX_ESCAPES) for cell in row) + r" \\"
            for row in (self.header, *self.rows)
        )
        opening = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        return "\n".join([opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def encodable(text: str) -> str:
    """A file name that is not UTF-8 reaches Python with lone surrogates, which no file can hold."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Control characters in a name would break the table, or drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in encodable(text))
