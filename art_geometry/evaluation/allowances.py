"""Curves over the multiples of an allowance that differs by feature."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from art_geometry.adapter.schema import is_named
from art_geometry.adapter.threats import non_negative
from art_geometry.reporting.report import Report

MULTIPLES = (0.25, 0.5, 1.0, 2.0)


def is_allowance(eps: Any, x: Any, y: Any) -> bool:
    """A list of radii is in order, so one that is not, and has an entry for each feature, is an allowance."""
    if is_named(eps) or np.ndim(eps) > 1:
        return True
    shape = getattr(x, "shape", ())
    features = shape[-1] - (isinstance(x, pd.DataFrame) and isinstance(y, str)) if shape else None
    if np.shape(eps) != (features,) or features == 1:
        return False
    steps = np.diff(non_negative(eps, "eps").astype(np.float64))
    return not ((steps > 0).all() or (steps < 0).all())


def times(allowance: Any, multiple: float) -> Any:
    if isinstance(allowance, Mapping):
        return {column: multiple * non_negative(radius, "eps") for column, radius in allowance.items()}
    return multiple * (allowance if isinstance(allowance, pd.Series | pd.DataFrame) else non_negative(allowance, "eps"))


def as_multiple(report: Report, multiple: float) -> Report:
    return replace(report, eps=multiple, threat=report.threat | {"multiple": multiple})
