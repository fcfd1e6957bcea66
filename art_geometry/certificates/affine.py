"""Affine maps, each with a bound on how far floating-point arithmetic can stray from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

# Even a float64 model is given float32's errors, since ART's `predict` rounds its outputs to that.
UNIT_ROUNDOFF = 2.0**-24
LARGEST_SAFE = 1e15  # sums of products of two such numbers do not overflow float32
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# For the bias, a constant's own rounding, BatchNorm's root and division, and the float64 arithmetic of the proof.
_SPARE_ROUNDINGS = 8


@dataclass(frozen=True)
class Affine:
    """A computation whose result is within ``relative_error @ |v| + absolute_error`` of ``weight @ v + bias``.

    The two matrices may be sparse.
    """

    weight: Any
    bias: np.ndarray
    relative_error: Any
    absolute_error: np.ndarray

    @classmethod
    def exact(cls, weight: Any, bias: np.ndarray) -> Affine:
        return cls(weight, bias, 0 * weight, np.zeros_like(bias))

    @classmethod
    def rounded(cls, weight: Any, bias: np.ndarray, terms: int) -> Affine:
        """Sums of `terms` products, added in any order (Higham, Accuracy and Stability, section 3.1)."""
        roundings = terms + _SPARE_ROUNDINGS
        share = roundings * UNIT_ROUNDOFF / (1 - roundings * UNIT_ROUNDOFF)
        underflow = _SMALLEST_NORMAL * (2 * roundings + abs(weight) @ np.ones(weight.shape[1]))
        return cls(weight, bias, share * abs(weight), share * np.abs(bias) + underflow)

    @classmethod
    def identity(cls, width: int) -> Affine:
        return cls.exact(_diagonal(np.ones(width)), np.zeros(width))

    @classmethod
    def scaling(cls, factors: np.ndarray) -> Affine:
        return cls.rounded(_diagonal(factors), np.zeros_like(factors), terms=1)

    @classmethod
    def shift(cls, offsets: np.ndarray) -> Affine:
        return cls.rounded(_diagonal(np.ones_like(offsets)), offsets, terms=1)

    def then(self, after: Affine) -> Affine:
        """`after` passes on this map's error, and adds its own in proportion to this map's result."""
        passed_on = abs(after.weight) + after.relative_error
        return Affine(
            weight=after.weight @ self.weight,
            bias=after.weight @ self.bias + after.bias,
            relative_error=passed_on @ self.relative_error + after.relative_error @ abs(self.weight),
            absolute_error=passed_on @ self.absolute_error + after.error(np.abs(self.bias)),
        )

    def error(self, magnitudes: np.ndarray) -> np.ndarray:
        """For any input whose entries are at most this large."""
        return np.asarray(self.relative_error @ magnitudes + self.absolute_error)

    def dense(self) -> Affine:
        weight, relative_error = (sparse.csr_array(matrix).toarray() for matrix in (self.weight, self.relative_error))
        return Affine(weight, self.bias, relative_error, self.absolute_error)

    def can_overflow(self) -> bool:
        """The errors tell how large the values are on the way, even where they cancel in the end."""
        sizes = self.weight, self.bias, self.relative_error / UNIT_ROUNDOFF, self.absolute_error / UNIT_ROUNDOFF
        return not all(abs(values).max() < LARGEST_SAFE for values in sizes)


def _diagonal(values: np.ndarray) -> Any:
    return sparse.csr_array(sparse.diags(values))
