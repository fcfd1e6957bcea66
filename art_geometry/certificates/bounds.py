"""Linear bounds on each value in a ReLU network, over a region (Wong and Kolter 2018; Zhang et al. 2018)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from art_geometry.certificates.affine import LARGEST_SAFE, Affine
from art_geometry.certificates.region import Region


class Bounded(NamedTuple):
    """A layer whose outputs are within `error` of ``weight @ v + bias``, and lie from `low` to `high`.

    v is the ReLU of the layer before it, or for the first layer, the region's t.
    """

    weight: np.ndarray
    bias: np.ndarray
    error: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def outputs(self, chosen: np.ndarray | list[int]) -> Bounded:
        return Bounded(*(field[chosen] for field in self))


def bounded(layers: Sequence[Affine], region: Region) -> list[Bounded] | None:
    """None if the model could overflow in the region."""
    result: list[Bounded] = []
    magnitudes = region.magnitudes()
    for layer in layers:
        if not magnitudes.max() < LARGEST_SAFE:
            return None
        weight, bias, error = layer.weight, layer.bias, layer.error(magnitudes)
        if not result:
            error = error + np.abs(weight) @ region.blur
            weight, bias = weight * region.stride, bias + weight @ region.origin
        both_signs = np.vstack([weight, -weight])
        least = np.maximum(*(_least(both_signs, result, region.length, parallel) for parallel in (False, True)))
        low, negated_high = np.split(least, 2)
        result.append(Bounded(weight, bias, error, low + bias - error, bias + error - negated_high))
        magnitudes = result[-1].high.clip(0)
    return result


def _least(rows: np.ndarray, earlier: list[Bounded], length: np.ndarray, parallel: bool) -> np.ndarray:
    """A lower bound on ``rows @ v``, from a line above and a line below each earlier ReLU.

    The line above is the chord. Any line through zero with a slope from 0 to 1 lies below: the one `parallel` to the
    chord, or else the nearer of the ReLU's own two halves.
    """
    constant = np.zeros(len(rows))
    for layer in reversed(earlier):
        below_zero, above_zero = layer.low.clip(None, 0), layer.high.clip(0)
        chord = np.divide(above_zero, above_zero - below_zero, out=np.zeros_like(above_zero), where=above_zero > 0)
        constant -= rows.clip(None, 0) @ (chord * below_zero)
        rows = rows * np.where(rows < 0, chord, chord if parallel else chord.round())
        constant += rows @ layer.bias - np.abs(rows) @ layer.error
        rows = rows @ layer.weight
    return np.asarray(constant + rows.clip(None, 0) @ length)
