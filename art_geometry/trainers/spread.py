"""The size and shape of the training data, from which the isometry penalty takes its defaults."""

from __future__ import annotations

import numpy as np

from art_geometry.adapter.arrays import blocks


def spread(x: np.ndarray, *, one_range: bool) -> np.ndarray:
    """Semi-axes, shaped like one input, of an ellipsoid at the data's root mean square distance from its mean.

    It is a ball when the features share a unit, as pixels do. Otherwise each axis follows its feature's standard
    deviation. `one_range` says that the classifier declares a single range for all features.
    """
    mean = sum(block.sum(0, dtype=np.float64) for block in blocks(x)) / len(x)
    variance = np.asarray(sum(np.square(block - mean).sum(0) for block in blocks(x))) / len(x)
    spans = x.max(0).astype(np.float64) - x.min(0)
    if not spans.any():
        raise ValueError("All training inputs are equal, so the radius cannot be taken from them.")
    if x.ndim > 3 or _share_a_unit(spans[spans > 0], one_range):
        return np.full(variance.shape, np.sqrt(variance.sum()))
    deviation = np.sqrt(variance)
    # The data say nothing about a constant feature's scale, and zero would leave it unprotected.
    return np.where(spans > 0, deviation, np.median(deviation[spans > 0])) * np.sqrt(np.count_nonzero(spans))


def _share_a_unit(spans: np.ndarray, one_range: bool) -> bool:
    return bool(np.median(spans) >= spans.max() / 2 and (one_range or spans.min() >= spans.max() / 20))
