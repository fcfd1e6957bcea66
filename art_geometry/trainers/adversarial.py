"""Adversarial examples for a training batch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_geometry.adapter.arrays import class_indices
from art_geometry.adapter.art_attacks import generate
from art_geometry.adapter.capabilities import require_atrm_derivatives
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import step_in_radii, threat_model
from art_geometry.attacks.atrm import ATRMAttack
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.runtime.modes import module_mode
from art_geometry.search.atrm import ATRMOptions, ATRMSearch
from art_geometry.search.constrained import relaxing
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points
from art_geometry.trainers.batches import Source
from art_geometry.trainers.noise import takes_inputs_outside_box
from art_geometry.trainers.objective import Batch
from art_geometry.trainers.trainee import Trainee


@dataclass
class ATRMExamples:
    """Replaces a share of each batch by ATRM's examples, at a radius that grows from zero over `ramp` epochs."""

    trainee: Trainee
    options: ATRMOptions
    threat: ThreatModel
    step: torch.Tensor | None
    ratio: float
    ramp: float
    noisy_start: bool = False
    through_gates: bool = False

    def __call__(self, batch: Batch) -> Batch:
        chosen = batch.share(self.ratio)
        return batch.with_inputs(chosen, self.of_rows(batch, chosen))

    def of_rows(self, batch: Batch, chosen: torch.Tensor | slice) -> torch.Tensor:
        points, options = batch.points(self.threat, self.ramp, chosen), self.options
        step = self.step if self.step is None or len(self.step) == 1 else batch.own(self.step)[chosen]
        if options.sigma is not None:
            options = replace(options, sigma=options.sigma * batch.growth(self.ramp))
        projected = self.through_gates or options.max_iter > 1 or isinstance(self.threat, ConstrainedThreat)
        if self.noisy_start and projected:
            options = replace(options, num_random_init=max(1, options.num_random_init))

        def search(model: SearchModel, points: Points) -> Found:
            atrm = ATRMSearch(model, options, points, step)
            return atrm.through_gates() if self.through_gates else atrm.run()

        with module_mode(self.trainee.network.model, training=False):
            if self.noisy_start and options.num_random_init == 0 and options.sigma is None:
                return self._noisy_step(points, step)
            return relaxing(search)(self.trainee.for_search, points).x_adv

    def with_steps(self, count: int) -> ATRMExamples:
        return self if count == self.options.max_iter else replace(self, options=replace(self.options, max_iter=count))

    @cached_property
    def _may_leave_box(self) -> bool:
        """Clipping costs one-step L-infinity training on images several points."""
        network, reach = self.trainee.network, 2 * self.threat.radius.max()
        return self.threat.norm == np.inf and network.sample.ndim > 2 and takes_inputs_outside_box(network, reach)

    def _noisy_step(self, points: Points, step: torch.Tensor | None) -> torch.Tensor:
        """Without noise, and with a projection, one-step training overfits to its own step."""
        clip = (lambda x: x) if self._may_leave_box else points.threat.clip
        start = clip(points.x + points.threat.sample(points.x))
        return clip(ATRMSearch(self.trainee.for_search, self.options, points, step).step_from(start))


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


def examples_of(owner: Any, trainee: Trainee, source: Source, *, ratio: float, ramp: float) -> ATRMExamples:
    """`owner` has the attributes of an `ATRMAttack`."""
    network, options = trainee.network, ATRMOptions.of(owner)
    schema = replace(source.schema, constraints=owner.constraints)
    threat = threat_model(network, source.shape, owner.norm, owner.eps, owner.mask, schema)
    with module_mode(network.model, training=False):
        require_atrm_derivatives(network, options.metric)
    return ATRMExamples(trainee, options, threat, step_in_radii(network, source.shape, owner, schema), ratio, ramp)


def examples_from(
    attack: EvasionAttack, trainee: Trainee, source: Source, ratio: float, ramp: float, mask: Any
) -> ATRMExamples | ForeignExamples:
    """`mask` is a tensor shaped like a threat model's radius, or None."""
    if type(attack) is not ATRMAttack or attack.minimal or attack.estimator is not trainee.network.classifier:
        return ForeignExamples(trainee.network, attack, ratio, ramp, mask)
    examples = examples_of(attack, trainee, source, ratio=ratio, ramp=ramp)
    return examples if mask is None else replace(examples, threat=examples.threat.scaled(mask))
