"""CSV files as spreadsheets save them. What could be read in two ways is refused, with its line and column."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from art_geometry.loading.split import Split
from art_geometry.runtime.chunks import require_memory

_SEPARATORS = "\t;|,"  # a comma comes last, since it may be a decimal mark beside any of the others
_TRUTH = {"true": "1", "false": "0"}
_BYTES_HELD = 30  # for each byte of the file


def read_csv(
    path: Path, *, labels: str | None, ids: str | None, columns: Sequence[str] | None, decimal: str | None
) -> Split:
    """The inputs are `columns`, by default all but those of the labels and the ids."""
    require_memory(_BYTES_HELD * path.stat().st_size, torch.device("cpu"), f"Reading {path}", "Save a part of it.")
    cells, separator = _cells(path)
    if ids is None and cells.columns[0] == "":  # the index that pandas and R write
        ids = ""
    inputs = list(columns or cells.columns.drop([labels, ids], errors="ignore"))
    for name in (name for name in (labels, ids, *inputs) if name is not None):
        if name not in cells.columns:
            raise ValueError(f"{path} has no column {name!r}; its header is {', '.join(map(repr, cells.columns))}.")

    reader = _Numbers(path, decimal, in_doubt=separator == ";")
    x = pd.DataFrame({name: reader.of(cells[name]) for name in inputs})
    split = Split(x, None, ids=np.array([f"line {line}" for line in cells.index] if ids is None else cells[ids], str))
    if labels is None:
        return split
    return split._replace(y=reader.labels(cells[labels]))


def _cells(path: Path) -> tuple[pd.DataFrame, str]:
    """The text of each cell by its line's number, without titles, empty rows and empty columns."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    lines = [line for line in text.splitlines() if line.strip()]
    separator = next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in lines) > len(lines)), ",")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = dict((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None

    width = max(map(len, rows.values()), default=0)
    table = pd.DataFrame([row + [""] * (width - len(row)) for row in rows.values()], index=list(rows))
    filled = (table != "").sum(axis=1)
    # A title fills one cell, and a header more.
    table = table[(filled > 0) & (filled > 1).cummax()]
    table = table.loc[:, (table != "").any()]
    if len(table) < 2:
        raise ValueError(f"{path} needs a header with two or more columns, and rows under it.")
    header = table.iloc[0]
    if (header.iloc[1:] == "").any():
        line = (table.loc[:, header == ""].iloc[:, -1] != "").idxmax()
        raise ValueError(f"{path}, line {line}: a cell has no column name in the header, which is line {header.name}.")
    if header.duplicated().any():
        raise ValueError(f"{path}, line {header.name}: the header has {header[header.duplicated()].iloc[0]!r} twice.")
    numbered = pd.to_numeric(header[header != ""], errors="coerce")
    if numbered.notna().all() and not np.array_equal(numbered, np.arange(len(numbered))):
        raise ValueError(f"{path}, line {header.name}: these are numbers. Add a header that names the columns.")
    return table.iloc[1:].set_axis(header.tolist(), axis=1), separator


class _Numbers:
    """With `in_doubt`, the file may come from a place where a point separates thousands."""

    def __init__(self, path: Path, decimal: str | None, *, in_doubt: bool) -> None:
        self._path, self._decimal, self._in_doubt = path, decimal, in_doubt and decimal is None

    def labels(self, cells: pd.Series) -> np.ndarray:
        """Numbers, or else text."""
        if (cells == "").any():
            raise self._error(cells, (cells == "").idxmax(), self._fault(""))
        return cells.to_numpy(str) if self._parsed(cells).isna().any() else self.of(cells).to_numpy()

    def _parsed(self, cells: pd.Series) -> pd.Series:
        text = cells.str.lower().replace(_TRUTH)
        if self._decimal == ",":
            text = text.str.translate(str.maketrans(",.", ".,"))
        return pd.to_numeric(text, errors="coerce").astype(float)

    def of(self, cells: pd.Series) -> pd.Series:
        values = self._parsed(cells)
        if (unread := ~np.isfinite(values)).any():
            line = unread.idxmax()
            raise self._error(cells, line, self._fault(cells[line]))
        pointed = cells[cells.str.contains(".", regex=False)]
        if self._in_doubt and len(pointed) and pointed.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}").all():
            question = "has a point that may separate thousands. If it is a decimal point, pass --decimal ."
            raise self._error(cells, pointed.index[0], question)
        return values

    def _fault(self, cell: str) -> str:
        if not cell:
            return "is empty. Fill it in, or remove the row."
        if "," in cell and "." not in cell and self._decimal != ",":
            return "is not a number. For decimal commas pass --decimal , and save it with no thousands separators."
        if any(character.isdigit() for character in cell):
            return "is not a plain number. Save it with no units and no thousands separators."
        return "is not a number. Encode it as the model expects, or leave the column out with --columns or --ids."

    def _error(self, cells: pd.Series, line: object, fault: str) -> ValueError:
        return ValueError(f"{self._path}, line {line}, column {cells.name!r}: {cells[line]!r} {fault}")
