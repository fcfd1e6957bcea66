"""ART's `norm`, `eps` and `mask`, as a threat model."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from art_geometry.adapter.arrays import as_numeric
from art_geometry.geometry import ThreatModel

if TYPE_CHECKING:
    from art_geometry.adapter.network import Network


def parse_norm(norm: Any) -> float:
    if isinstance(norm, str) and norm == "inf":
        return np.inf
    if isinstance(norm, Real) and not isinstance(norm, bool) and float(norm) >= 1:
        return float(norm)
    raise ValueError(f"norm must be np.inf, 'inf' or a number of at least 1, got {norm!r}.")


def non_negative(value: Any, name: str) -> np.ndarray:
    array = as_numeric(value, name)
    if array.size == 0 or not (np.isfinite(array).all() and array.min() >= 0):
        raise ValueError(f"{name} must be finite and non-negative, got {value!r}.")
    return array


def per_feature(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """`value` with as many axes as inputs of `shape`. As in ART it broadcasts; failing that, (n,) is per sample."""
    array = non_negative(value, name)
    candidates = [(1,) * (len(shape) - array.ndim) + array.shape]
    if array.ndim == 1:
        candidates.append(array.shape + (1,) * (len(shape) - 1))
    for candidate in candidates:
        if len(candidate) == len(shape) and all(size in (1, full) for size, full in zip(candidate, shape, strict=True)):
            return array.reshape(candidate)
    raise ValueError(f"{name} has shape {array.shape}, which fits neither one input {shape[1:]} nor all {shape}.")


def radii(network: Network, value: Any, name: str, mask: Any, shape: tuple[int, ...]) -> torch.Tensor:
    radius = network.tensor(per_feature(value, name, shape))
    return radius if mask is None else radius * network.tensor(per_feature(mask, "mask", shape) != 0)


def threat_model(network: Network, shape: tuple[int, ...], norm: Any, eps: Any, mask: Any = None) -> ThreatModel:
    return ThreatModel(parse_norm(norm), radii(network, eps, "eps", mask, shape), network.box)


def scalar_eps(threat: ThreatModel) -> float | None:
    """The one eps of every sample and feature, if there is one."""
    return float(threat.radius.max()) if threat.radius.min() == threat.radius.max() else None
