"""Whether a checkpoint belongs to this evaluation."""

from __future__ import annotations

from typing import Any

import numpy as np

from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network, defences
from art_geometry.evaluation.run import Options
from art_geometry.evaluation.saved_batches import SavedBatches
from art_geometry.geometry import ThreatModel
from art_geometry.runtime.checkpoints import Checkpoint, architecture
from art_geometry.runtime.randomness import seeded


def saved_batches(
    options: Options,
    network: Network,
    decisions: Decisions,
    x: np.ndarray,
    labels: np.ndarray,
    threats: list[ThreatModel],
) -> SavedBatches:
    if options.checkpoint is None:
        return SavedBatches(None, None)
    outputs, surrogate = network.outputs, options.surrogate
    model = [architecture(network.model), dict(network.model.state_dict()), defences(network.classifier)]
    attacks = [list(options.attacks or ()), None if surrogate is None else dict(surrogate.model.state_dict())]
    identity: dict[str, list[Any]] = {
        "model": [*model, outputs.kind, outputs.shift],
        "data set": [x, labels],
        "threat model": [[threat.norm, threat.radius, threat.box] for threat in threats],
        "protocol": [options.protocol, options.seed, options.mixed_precision is True, *attacks],
    }
    if options.constraints is not None:
        identity["threat model"].append(options.constraints)

    def in_version_1() -> dict[str, Any]:
        described = f"Outputs(kind={outputs.kind!r}, width={outputs.width}, shift={outputs.shift})"
        with seeded(0):
            return identity | {"model": [*model, described, network.predict(x)]}

    # A random model's logits say nothing about whether it is the same one.
    behaviour = None if decisions.random_model else decisions.sample_logits
    return SavedBatches(Checkpoint(options.checkpoint, identity, in_version_1), behaviour)
