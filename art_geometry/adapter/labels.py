"""Labels that are the names of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor


def by_index(labels: Any, class_names: Sequence[str] | None, name: str = "y") -> Any:
    """`labels` as class indices if they are text, and otherwise as they are."""
    if isinstance(labels, Tensor) or np.asarray(labels).dtype.kind not in "OU":
        return labels
    values = np.asarray(labels, object).ravel()
    if pd.api.types.infer_dtype(values) != "string":
        return labels
    if class_names is None:
        raise ValueError(f"{name} holds text such as {values[0]!r}. Pass class_names, in the model's order.")
    positions = {str(known): position for position, known in enumerate(class_names)}
    if unknown := [value for value in values if value not in positions]:
        raise ValueError(f"{name} holds {unknown[0]!r}, which is not among the class names.")
    return np.array([positions[value] for value in values])
