"""Users' inputs and labels, checked and brought to one form."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from art.estimators.classification import PyTorchClassifier

_BLOCK_VALUES = 2**20
BOX_ROUNDING = 1e-6
_SMALLEST_IMAGE = 64  # pixels


def as_numeric(value: Any, name: str) -> np.ndarray:
    """An array over the same memory where possible, so that a memory map stays on disk."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, pd.DataFrame):
        _check_columns(value, name)
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else array.astype(np.float64, casting=_casting(array))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def _check_columns(frame: pd.DataFrame, name: str) -> None:
    for column, values in frame.items():
        if values.isna().any():
            raise ValueError(f"{name} has no value in column {column!r}, row {values.isna().idxmax()!r}.")
        if not pd.api.types.is_numeric_dtype(values.infer_objects()):
            raise ValueError(f"Column {column!r} of {name} is not numeric. Encode it as the model expects, or drop it.")


def _casting(array: np.ndarray) -> Any:
    # A data frame of mixed column types arrives as objects; strings and complex numbers are mistakes.
    return "unsafe" if array.dtype == object else "safe"


def blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    """`x` in pieces small enough for temporaries of their size not to matter."""
    rows = max(1, _BLOCK_VALUES * len(x) // max(x.size, 1))
    return (x[start : start + rows] for start in range(0, len(x), rows))


def may_be_pixels(x: np.ndarray) -> bool:
    """Flattened pixels, left at their saved scale, would make a model for [0, 1] look robust."""
    if x.dtype == np.uint8 and x.max() > 127:
        return True
    return bool(x[0].size >= _SMALLEST_IMAGE and x.min() >= 0 and 1 < x.max() <= 255)


def check_inputs(classifier: PyTorchClassifier, x: Any, name: str = "x", *, allow_empty: bool = False) -> np.ndarray:
    array = as_numeric(x, name)
    expected = tuple(classifier.input_shape)
    if array.ndim > 0 and len(array) == 0:
        if allow_empty:
            return array
        raise ValueError(f"{name} has no rows.")
    if array.ndim != len(expected) + 1 or any(
        size not in (None, -1, actual) for size, actual in zip(expected, array.shape[1:], strict=True)
    ):
        raise ValueError(f"{name} has shape {array.shape}, but the classifier takes (n, *{expected}).")
    box = clip_bounds(classifier)
    for block in blocks(array):
        lowest, highest = float(block.min()), float(block.max())
        if not np.abs([lowest, highest]).max() <= np.finfo(np.float32).max:
            raise ValueError(f"{name} holds NaN or infinite values.")
        if box is not None and (lowest < box[0].max() or highest > box[1].min()):
            _check_box(block, *box, name)
    return array


def _check_box(block: np.ndarray, low: np.ndarray, high: np.ndarray, name: str) -> None:
    # ART rounds clip_values to float32, and undoing a normalization leaves errors in proportion to the range.
    slack = BOX_ROUNDING * np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (low, high)))
    outside = (block < low - slack) | (block > high + slack)
    if outside.any():
        pixels = high.max() <= 1 and 2 < block.max() <= 255
        raise ValueError(
            f"{name} holds {float(block[outside].max()):g}, outside the classifier's clip_values "
            f"({low.min():g} to {high.max():g}{', per feature' if low.size > 1 else ''}). "
            + ("It looks like 0-255 pixels: divide by 255." if pixels else "Rescale it, or correct clip_values.")
        )


def clip_bounds(classifier: PyTorchClassifier) -> tuple[np.ndarray, np.ndarray] | None:
    if classifier.clip_values is None:
        return None
    low, high = (np.asarray(bound, np.float64) for bound in classifier.clip_values)
    return low, high


def check_labels(classifier: PyTorchClassifier, y: Any, rows: int, name: str = "y") -> np.ndarray:
    """Class indices of shape (n,), or probabilities of shape (n, c) if any label is soft."""
    if y is None:
        raise ValueError(f"{name} is required: pass the true labels.")
    labels, classes = as_numeric(y, name), classifier.nb_classes
    if labels.ndim not in (1, 2) or len(labels) != rows:
        raise ValueError(f"{name} has shape {labels.shape}, but needs one label for each of the {rows} inputs.")
    if not np.isfinite(labels).all():
        raise ValueError(f"{name} holds NaN or infinite values.")
    if labels.ndim == 2 and labels.shape[1] != 1:
        if labels.shape[1] != classes:
            raise ValueError(f"{name} has {labels.shape[1]} columns, but the classifier has {classes} classes.")
        if labels.min() < 0 or np.abs(labels.sum(1, dtype=np.float64) - 1).max() > 1e-2:
            raise ValueError(f"Each row of {name} must be one-hot, or probabilities that sum to 1.")
        return labels.argmax(1) if labels.max(1).min() == 1 else labels.astype(np.float64)
    labels = labels.reshape(-1).astype(np.float64)
    if labels.min() < 0 or labels.max() > classes - 1:
        raise ValueError(f"{name} runs from {labels.min():g} to {labels.max():g}, outside classes 0 to {classes - 1}.")
    if (labels == labels.round()).all():
        return labels.astype(np.int64)
    if classes == 2:
        return np.stack([1 - labels, labels], 1)
    raise ValueError(f"{name} must hold whole class indices, or one column per class.")


def class_indices(labels: Any) -> Any:
    """The top class of checked labels, as an array or a tensor."""
    return labels if labels.ndim == 1 else labels.argmax(1)
