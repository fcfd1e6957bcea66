"""Adversarial examples for a training batch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import threat_model
from art_geometry.attacks.atrm import ATRMAttack
from art_geometry.attacks.atrm_search import ATRMOptions, ATRMSearch
from art_geometry.attacks.foreign import generate
from art_geometry.geometry import ThreatModel
from art_geometry.runtime.constants import constant_weights
from art_geometry.runtime.modes import module_mode, seeded
from art_geometry.trainers.objective import Batch


@dataclass
class ATRMExamples:
    """Replaces a share of each batch by ATRM's examples, at a radius that grows from zero over `ramp` epochs."""

    network: Network
    options: ATRMOptions
    threat: ThreatModel
    step: torch.Tensor
    ratio: float
    ramp: float
    noisy_start: bool

    def __call__(self, batch: Batch) -> Batch:
        chosen = batch.share(self.ratio)
        x, labels = batch.x[chosen], class_indices(batch.labels)[chosen]
        growth = batch.growth(self.ramp)
        threat = replace(self.threat, radius=batch.own(self.threat.radius) * growth)[chosen]
        step = batch.own(self.step)
        step = step if len(step) == 1 else step[chosen]
        options = self.options
        if options.sigma is not None:
            options = replace(options, sigma=options.sigma * growth)
        with module_mode(self.network.model, training=False), constant_weights():
            if self.noisy_start and options.max_iter == 1 and options.num_random_init == 0 and options.sigma is None:
                return batch.with_inputs(chosen, self._noisy_step(x, labels, threat, step))
            if self.noisy_start and options.max_iter > 1:
                options = replace(options, num_random_init=max(1, options.num_random_init))
            return batch.with_inputs(chosen, ATRMSearch(self.network, options, x, labels, threat, step).run().x_adv)

    @cached_property
    def _may_leave_box(self) -> bool:
        """Clipping costs one-step L-infinity training several points, but some models are undefined outside the box."""
        network = self.network
        if self.threat.norm != np.inf or network.box is None or network.preprocessing.has_defences:
            return False
        reach = 2 * self.threat.radius.max()
        outside = torch.stack(
            [
                (network.box[0] - reach).expand_as(network.sample[0]),
                (network.box[1] + reach).expand_as(network.sample[0]),
            ]
        )
        with torch.no_grad(), seeded(0):
            return network.sample.ndim > 2 and bool(network(outside).isfinite().all())

    def _noisy_step(
        self, x: torch.Tensor, labels: torch.Tensor, threat: ThreatModel, step: torch.Tensor
    ) -> torch.Tensor:
        """Without noise, and with a projection, one-step training overfits to its own step."""
        clip = (lambda points: points) if self._may_leave_box else threat.clip
        start = clip(x + threat.sample(x))
        return clip(ATRMSearch(self.network, self.options, x, labels, threat, step).step_from(start))


class ForeignExamples:
    """Replaces a share of each batch by the examples of any ART attack."""

    def __init__(self, network: Network, attack: EvasionAttack, ratio: float, ramp: float, mask: Any) -> None:
        self._network, self._attack, self._ratio, self._ramp, self._mask = network, attack, ratio, ramp, mask

    def __call__(self, batch: Batch) -> Batch:
        chosen = batch.share(self._ratio)
        x = batch.x[chosen]
        mask = None if self._mask is None else batch.own(self._mask).expand_as(batch.x)[chosen]
        x_adv = generate(self._attack, self._network, x, class_indices(batch.labels)[chosen], mask)
        if not x_adv.isfinite().all():
            raise FloatingPointError("attack returned non-finite examples. The model keeps its last good weights.")
        # Shortening the perturbation ramps any attack, whatever its parameters are called.
        return batch.with_inputs(chosen, x.lerp(x_adv, batch.growth(self._ramp)))


def examples_from(
    attack: EvasionAttack, network: Network, shape: tuple[int, ...], ratio: float, ramp: float, mask: Any
) -> ATRMExamples | ForeignExamples:
    """`mask` is a tensor shaped like a threat model's radius, or None."""
    if type(attack) is not ATRMAttack or attack.estimator is not network.classifier:
        return ForeignExamples(network, attack, ratio, ramp, mask)
    options = ATRMOptions.of(attack)
    with module_mode(network.model, training=False):
        options.check_network(network)
    threat = threat_model(network, shape, attack.norm, attack.eps, attack.mask).scaled(1.0 if mask is None else mask)
    step = options.step_in_radii(network, shape, attack.eps)
    return ATRMExamples(network, options, threat, step, ratio, ramp, noisy_start=False)
