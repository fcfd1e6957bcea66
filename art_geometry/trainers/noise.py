"""Gaussian noise on training inputs, and whether a model can take the inputs that it puts outside the box."""

from dataclasses import replace

import torch
from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.runtime.modes import module_mode
from art_geometry.runtime.randomness import seeded
from art_geometry.trainers.objective import Batch

_FURTHEST_DEVIATIONS = 6


class Noise:
    """`deviation` has one row, or one for each training sample. It grows from zero over `ramp` epochs."""

    def __init__(self, network: Network, deviation: Tensor, ramp: float) -> None:
        self._deviation, self._ramp = deviation, ramp
        # Clipped noise is biased, and teaches nothing about the inputs that lie on the box.
        free = takes_inputs_outside_box(network, _FURTHEST_DEVIATIONS * deviation.amax(0))
        self._box = None if free else network.box

    def __call__(self, batch: Batch) -> Batch:
        deviation = batch.own(self._deviation) * batch.growth(self._ramp)
        noisy = torch.addcmul(batch.x, torch.randn_like(batch.x), deviation)
        return replace(batch, x=noisy if self._box is None else noisy.clamp(*self._box))


def takes_inputs_outside_box(network: Network, reach: Tensor) -> bool:
    """Whether the model is finite at `reach` beyond `clip_values`. ART's defences assume inputs within them."""
    if network.box is None:
        return True
    if network.preprocessing.has_defences:
        return False
    row, (low, high) = network.sample[0], network.box
    outside = torch.stack([torch.where(edge.isfinite(), edge, row) for edge in (low - reach, high + reach)])
    with torch.no_grad(), seeded(0), module_mode(network.model, training=False):
        return bool(network.logits(outside).isfinite().all())
