"""The size and shape of the training data, from which the isometry penalty takes its defaults."""

import math

import numpy as np

from art_geometry.adapter.arrays import blocks, class_indices
from art_geometry.adapter.network import Network
from art_geometry.trainers.batches import Source

_RADIUS_PER_CLASS_GAP = 1.4
# Classes can share a mean, or lie further apart than their members lie from the boundary.
_LEAST_RADIUS_PER_SPREAD, _MOST_RADIUS_PER_SPREAD = 0.15, 0.7
_MOST_VALUES = 2**24  # so many settle the class means, and more would cost as much as a short run
EPS_PER_RADIUS = 0.25


def spread(network: Network, source: Source) -> np.ndarray:
    """Semi-axes of an ellipsoid at the data's root mean square distance from its mean, with a batch axis of one.

    It is a ball when the features share a unit, as pixels do. Otherwise each axis follows its feature's standard
    deviation. All are zero if the inputs are all equal.
    """
    x, one_range = source.preview, network.box is not None and network.box[0].numel() == 1
    mean = sum(block.sum(0, dtype=np.float64) for block in blocks(x)) / len(x)
    variance = np.asarray(sum(np.square(block - mean).sum(0) for block in blocks(x))) / len(x)
    spans = x.max(0).astype(np.float64) - x.min(0)
    if x.ndim > 3 or not spans.any() or _share_a_unit(spans[spans > 0], one_range):
        return np.full((1,) * x.ndim, np.sqrt(variance.sum()) * spans.any())
    deviation = np.sqrt(variance)
    # The data say nothing about a constant feature's scale, and zero would leave it unprotected.
    return np.where(spans > 0, deviation, np.median(deviation[spans > 0]))[None] * np.sqrt(np.count_nonzero(spans))


def natural_radii(network: Network, source: Source) -> np.ndarray:
    """Semi-axes shaped like the data's spread, which reach from one class a little past the next."""
    axes = spread(network, source)
    return axes * class_reach(source, axes)


def class_reach(source: Source, axes: np.ndarray) -> float:
    """The length of `natural_radii`, for inputs measured in units of `axes`. An axis of 0 leaves a feature out."""
    count = min(len(source.preview), max(2, _MOST_VALUES // source.preview[0].size))
    rows = np.sort(np.random.default_rng(0).choice(len(source.preview), count, replace=False))
    x = (source.preview[rows] / np.where(axes > 0, axes, np.inf).astype(np.float32)).reshape(count, -1)
    x -= x.mean(0, dtype=np.float64)
    size = math.sqrt(np.square(x).sum(dtype=np.float64) / count)
    reach = _RADIUS_PER_CLASS_GAP * _class_gap(x, class_indices(source.preview_labels[rows]), size)
    return float(np.clip(reach, _LEAST_RADIUS_PER_SPREAD * size, _MOST_RADIUS_PER_SPREAD * size))


def _class_gap(x: np.ndarray, labels: np.ndarray, size: float) -> float:
    """The average distance from a class's mean to the nearest other, for centred rows of root mean square `size`."""
    classes, counts = np.unique(labels, return_counts=True)
    if not 1 < len(classes) < len(x):
        return 0.0
    means = np.stack([x[labels == label].mean(0, dtype=np.float64) for label in classes])
    products = means @ means.T
    within = (len(x) * size**2 - counts @ products.diagonal()) / (len(x) - len(classes))
    # Sampling error lengthens a mean, and with few rows to a class it would pass for a gap.
    squares = products.diagonal() - within / counts
    distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))
    np.fill_diagonal(distances, np.inf)
    return float(distances.min(1).mean())


def _share_a_unit(spans: np.ndarray, one_range: bool) -> bool:
    return bool(np.median(spans) >= spans.max() / 2 and (one_range or spans.min() >= spans.max() / 20))
