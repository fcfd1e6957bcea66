"""The least output of a ReLU network over a region, as a mixed-integer program (Tjeng et al. 2019).

The solver works in floating point, to absolute tolerances. So each value is scaled to a size of 1, each equation is
loosened by more than those tolerances, and only a bound that clears them counts. The program always has a solution,
the point itself, so a solver that finds it infeasible has failed, and has proved nothing.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from art_geometry.certificates.bounds import Bounded
from art_geometry.certificates.region import Region

_FEASIBILITY_TOLERANCE, _OPTIMALITY_TOLERANCE = 1e-6, 1e-7  # those of HiGHS
_SMALLEST_COEFFICIENT = 1e-8  # HiGHS ignores those under a tenth of this
_SIGN_GAP = 0.9  # at a relative gap under 1, the bound has the sign of the best solution, which is all that matters
_SOLVED, _OUT_OF_TIME = 0, 1


class Minimum(NamedTuple):
    """Whether the output is proved positive, and the region's t at the least output found."""

    positive: bool
    t: np.ndarray | None


def minimize(layers: Sequence[Bounded], region: Region, seconds: float) -> Minimum:
    """The last of `layers` has one output."""
    program = _Program()
    inputs = program.variables(np.zeros_like(region.length), region.length, whole=region.whole)
    for group in region.groups:
        missing = round(1 - region.origin[group].sum())
        program.require(program.picking(inputs[group]).sum(0, keepdims=True), missing, missing)
    sums = _with_errors(program, layers[0], layers[0].weight, layers[0].bias)
    for before, layer in pairwise(layers):
        values = _relu(program, before, sums)
        sums = _with_errors(program, layer, layer.weight @ values.factors, layer.weight @ values.constant + layer.bias)
    output, _ = _as_variables(program, layers[-1], sums)

    result = program.solve(output, seconds)
    if result.status not in (_SOLVED, _OUT_OF_TIME) or result.x is None:
        return Minimum(False, None)
    bound = result.mip_dual_bound if program.whole.any() else result.fun if result.status == _SOLVED else None
    # Each variable can be left a tolerance short of its best, over the whole of its range.
    doubt = _FEASIBILITY_TOLERANCE + _OPTIMALITY_TOLERANCE * (program.high - program.low).sum()
    return Minimum(bound is not None and bool(min(bound, result.fun) > doubt), result.x[inputs])


class _Linear(NamedTuple):
    """The values ``factors @ variables + constant``."""

    factors: np.ndarray
    constant: np.ndarray


def _with_errors(program: _Program, layer: Bounded, factors: np.ndarray, constant: np.ndarray) -> _Linear:
    """The solver chooses each sum's rounding error, as an attacker would."""
    ones = np.ones(len(constant))
    errors = program.picking(program.variables(-ones, ones))
    return _Linear(program.widened(factors) + layer.error[:, None] * errors, constant)


def _as_variables(program: _Program, layer: Bounded, sums: _Linear) -> tuple[np.ndarray, np.ndarray]:
    """Variables that equal the layer's `sums`, and the unit in which each does."""
    unit = np.maximum(np.abs(layer.low), np.abs(layer.high))
    scaled = program.variables(layer.low / unit - _FEASIBILITY_TOLERANCE, layer.high / unit + _FEASIBILITY_TOLERANCE)
    constant = sums.constant / unit
    program.require(program.picking(scaled) - program.widened(sums.factors) / unit[:, None], constant, constant)
    return scaled, unit


def _relu(program: _Program, layer: Bounded, sums: _Linear) -> _Linear:
    """Only a sum that can have either sign needs a gate. At 1 it makes the value equal to the sum, and at 0 zero."""
    positive, either = layer.low >= 0, (layer.low < 0) & (layer.high > 0)
    scaled, unit = _as_variables(program, layer.outputs(either), _Linear(sums.factors[either], sums.constant[either]))
    low, high, zeros = program.low[scaled], program.high[scaled], np.zeros(len(scaled))
    indices = scaled, program.variables(zeros, high), program.variables(zeros, zeros + 1, whole=True)
    total, value, gate = map(program.picking, indices)
    program.require(value - total, 0, np.inf)
    program.require(value - total - low[:, None] * gate, -np.inf, -low)
    program.require(value - high[:, None] * gate, -np.inf, 0)

    factors = program.widened(sums.factors) * positive[:, None]
    factors[either] = unit[:, None] * value
    return _Linear(factors, sums.constant * positive)


class _Program:
    """Variables go by their indices. A matrix has a column for each variable that there was when it was made."""

    def __init__(self) -> None:
        self.low: np.ndarray = np.empty(0)
        self.high: np.ndarray = np.empty(0)
        self.whole: np.ndarray = np.empty(0, bool)
        self._rows: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def variables(self, low: np.ndarray, high: np.ndarray, whole: np.ndarray | bool = False) -> np.ndarray:
        first = len(self.low)
        self.low, self.high = np.append(self.low, low), np.append(self.high, high)
        self.whole = np.append(self.whole, np.broadcast_to(whole, len(low)))
        return np.arange(first, len(self.low))

    def picking(self, variables: np.ndarray) -> np.ndarray:
        return (variables[:, None] == np.arange(len(self.low))).astype(np.float64)

    def widened(self, factors: np.ndarray) -> np.ndarray:
        return np.pad(factors, ((0, 0), (0, len(self.low) - factors.shape[1])))

    def require(self, factors: np.ndarray, low: Any, high: Any) -> None:
        """Bounds ``factors @ variables``. A factor too small for the solver is taken out, and loosens the bounds."""
        ignored = factors * (np.abs(factors) < _SMALLEST_COEFFICIENT)
        slack = np.abs(ignored) @ np.maximum(-self.low, self.high) + _FEASIBILITY_TOLERANCE
        self._rows.append((factors - ignored, low - slack, high + slack))

    def solve(self, objective: np.ndarray, seconds: float) -> Any:
        factors, low, high = zip(*self._rows, strict=True)
        rows = LinearConstraint(np.vstack(list(map(self.widened, factors))), np.concatenate(low), np.concatenate(high))
        return milp(
            self.picking(objective)[0],
            integrality=self.whole,
            bounds=Bounds(self.low, self.high),
            constraints=rows,
            # Presolve would rewrite the program by tolerances of its own, and saves no time here.
            options={"time_limit": seconds, "mip_rel_gap": _SIGN_GAP, "presolve": False},
        )
