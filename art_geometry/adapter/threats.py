"""ART's `norm`, `eps` and `mask`, as a threat model."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from art_geometry.adapter.arrays import as_numeric
from art_geometry.adapter.network import Network
from art_geometry.adapter.schema import NO_SCHEMA, Schema, is_named
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.search.stages import Points

_ROUNDING = 4e-7


def parse_norm(norm: Any) -> float:
    if isinstance(norm, str) and norm == "inf":
        return np.inf
    if isinstance(norm, Real) and not isinstance(norm, bool) and float(norm) >= 1:
        return float(norm)
    raise ValueError(f"norm must be np.inf, 'inf' or a number of at least 1, got {norm!r}.")


def non_negative(value: Any, name: str) -> np.ndarray:
    array = as_numeric(list(value.values()) if isinstance(value, Mapping) else value, name)
    if array.size == 0 or not (np.isfinite(array).all() and array.min() >= 0):
        raise ValueError(f"{name} must be finite and non-negative, got {value!r}.")
    return array


def per_feature(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """`value` with as many axes as inputs of `shape`. As in ART it broadcasts; failing that, (n,) is per sample."""
    array = non_negative(NO_SCHEMA.by_position(value, name), name)
    candidates = [(1,) * (len(shape) - array.ndim) + array.shape]
    if array.ndim == 1:
        candidates.append(array.shape + (1,) * (len(shape) - 1))
    for candidate in candidates:
        if len(candidate) == len(shape) and all(size in (1, full) for size, full in zip(candidate, shape, strict=True)):
            return array.reshape(candidate)
    raise ValueError(f"{name} has shape {array.shape}, which fits neither one input {shape[1:]} nor all {shape}.")


def radii(
    network: Network, value: Any, name: str, mask: Any, shape: tuple[int, ...], schema: Schema = NO_SCHEMA
) -> torch.Tensor:
    for column, entry in value.items() if is_named(value) else ():
        non_negative(entry, f"{name} of {column!r}")
    radius = network.tensor(per_feature(schema.by_position(value, name), name, shape))
    if mask is None:
        return radius
    flags = per_feature(schema.mask(mask), "mask", shape)
    if not np.isin(flags, (0, 1)).all():
        raise ValueError("mask must hold only 0 and 1. To give features allowances of their own, pass an array as eps.")
    return radius * network.tensor(flags)


def threat_model(
    network: Network, shape: tuple[int, ...], norm: Any, eps: Any, mask: Any = None, schema: Schema = NO_SCHEMA
) -> ThreatModel:
    ball = parse_norm(norm), radii(network, eps, "eps", mask, shape, schema), network.box
    rules = schema.rules(network)
    return ThreatModel(*ball) if rules is None else ConstrainedThreat(*ball, rules=rules)


def check_room(threat: ThreatModel, schema: Schema) -> None:
    """A feature whose eps is under its step never moves, which makes any model look robust."""
    if not isinstance(threat, ConstrainedThreat):
        return
    radius = threat.radius.amax(0).expand_as(threat.rules.step)
    # A switch of category moves two columns, which share the allowance.
    least = torch.where(threat.rules.grouped, 2 ** (1 / threat.norm), threat.rules.step)
    stuck = (radius > 0) & (radius < least * (1 - _ROUNDING))
    if stuck.any() and (stuck == (radius > 0)).all():
        raise ValueError("eps is under one step of the constraints everywhere, so no input could change. Raise eps.")
    if stuck.any():
        first = schema.name(int(stuck.flatten().nonzero()[0]))
        warnings.warn(
            f"{int(stuck.sum())} features, such as {first}, cannot change: eps is under one step of theirs.",
            stacklevel=2,
        )


def points_of(network: Network, x: np.ndarray, labels: np.ndarray, threat: ThreatModel, rows: np.ndarray) -> Points:
    """Some `rows` of the user's data, on the device."""
    return Points(network.tensor(x[rows]), network.labels(labels[rows]), threat[network.labels(rows)], rows)


def check_eps_step(eps_step: Any) -> None:
    if eps_step is not None and not non_negative(eps_step, "eps_step").any():
        raise ValueError("eps_step must be positive, or None to derive it from eps.")


def step_in_radii(
    network: Network, shape: tuple[int, ...], owner: Any, schema: Schema = NO_SCHEMA
) -> torch.Tensor | None:
    """An attack's or a trainer's `eps_step` as a share of its `eps`, shaped like a threat model's radius."""
    if owner.eps_step is None:
        return None
    step, radius = (
        per_feature(schema.by_position(getattr(owner, key), key), key, shape) for key in ("eps_step", "eps")
    )
    share = step / np.where(radius > 0, radius, np.inf)
    if ((share * owner.max_iter < 1 - 1e-6) & (radius > 0)).any():
        warnings.warn(
            f"{owner.max_iter} steps of eps_step cannot reach eps, so the attack is weaker than eps suggests. "
            "Raise eps_step or max_iter, or leave eps_step=None.",
            stacklevel=4,
        )
    return network.tensor(share)
