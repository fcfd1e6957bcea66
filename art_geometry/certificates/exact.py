"""Decides one point of a dense ReLU network: by linear bounds where they are enough, and otherwise by the solver."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from art_geometry.certificates.affine import Affine
from art_geometry.certificates.bounds import bounded
from art_geometry.certificates.dense import DenseNetwork
from art_geometry.certificates.program import minimize
from art_geometry.certificates.region import Region


class Answer(NamedTuple):
    """A `candidate` is an input that seems to be misclassified. It has yet to be checked."""

    proved: bool
    candidate: np.ndarray | None = None


def decide(network: DenseNetwork, region: Region, label: int, seconds: float) -> Answer:
    """Whether all of `region` is of the class `label`. The solver has `seconds` for all rival classes together."""
    layers = network.leads(label)
    bounds = bounded(layers, region)
    if bounds is None:
        return Answer(False)
    *hidden, leads = bounds
    deadline, proved = time.monotonic() + seconds, True
    for rival in np.argsort(leads.low):
        if leads.low[rival] > 0:
            continue
        if (left := deadline - time.monotonic()) <= 0:
            return Answer(False)
        minimum = minimize([*hidden, leads.outputs([rival])], region, left)
        if minimum.t is not None and _least_lead(layers, candidate := region.point(minimum.t)) <= 0:
            return Answer(False, candidate)
        proved &= minimum.positive
    return Answer(proved)


def _least_lead(layers: Sequence[Affine], values: np.ndarray) -> float:
    for layer in layers[:-1]:
        values = (layer.weight @ values + layer.bias).clip(0)
    return float((layers[-1].weight @ values + layers[-1].bias).min())
