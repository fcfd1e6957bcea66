"""Whether a checkpoint belongs to this evaluation."""

from dataclasses import astuple
from typing import Any

import numpy as np
import torch

from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network, defences
from art_geometry.certificates.dense import DenseNetwork
from art_geometry.evaluation.run import Options
from art_geometry.evaluation.saved_batches import SavedBatches
from art_geometry.geometry import ThreatModel
from art_geometry.runtime.checkpoints import Checkpoint, architecture
from art_geometry.runtime.randomness import seeded

_UNCHANGED = ("standard", "transfer")  # since format version 1
# A file replays only under the rule that chose its stages. Raise this whenever the graded search would choose others.
_RULE = 2


def model_identity(network: Network) -> list[Any]:
    return [architecture(network.model), dict(network.model.state_dict()), defences(network.classifier)]


def saved_batches(
    options: Options,
    network: Network,
    decisions: Decisions,
    x: np.ndarray,
    labels: np.ndarray,
    threats: list[ThreatModel],
    dense: DenseNetwork | None,
    *,
    whole_curve: bool,
) -> SavedBatches:
    if options.checkpoint is None:
        return SavedBatches(None, None, None)
    outputs, surrogate = network.outputs, options.surrogate
    model = model_identity(network)
    settings = [options.seed, options.mixed_precision is True, list(options.attacks or ())]
    settings.append(None if surrogate is None else dict(surrogate.model.state_dict()))
    identity: dict[str, list[Any]] = {
        "model": [*model, outputs.kind, outputs.shift],
        "data set": [x, labels],
        "threat model": [[threat.norm, threat.radius, threat.box] for threat in threats],
        "protocol": [options.protocol, options.budget, *settings],
    }
    if dense is not None:
        identity["protocol"] += [options.time_limit, astuple(dense)]
    if whole_curve:
        identity["threat model"].append("every radius")
    if options.constraints is not None:
        identity["threat model"].append(options.constraints)

    def in_version_1() -> dict[str, Any]:
        described = f"Outputs(kind={outputs.kind!r}, width={outputs.width}, shift={outputs.shift})"
        protocol = "standard" if options.protocol == "thorough" else options.protocol  # the default, then and now
        with seeded(0):
            return identity | {"model": [*model, described, network.predict(x)], "protocol": [protocol, *settings]}

    # A random model's logits say nothing about whether it is the same one.
    behaviour = None if decisions.random_model else decisions.sample_logits
    checkpoint = Checkpoint(options.checkpoint, identity, in_version_1)
    state, same_stages = checkpoint.load(), options.protocol in _UNCHANGED
    if state is not None and "predicted" not in state:
        state = _from_version_1(state) if same_stages and not decisions.random_model else _examples_only(state)
    elif state is not None and state.get("rule") != _RULE and not same_stages:
        state = _examples_only(state)
    return SavedBatches(checkpoint, (state or {"entries": {}}) | {"rule": _RULE}, behaviour)


def _entries(state: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for of_stage in state["entries"].values() for entry in of_stage]


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    for entry in _entries(state):
        entry["pair_margins"] = torch.empty(len(entry["points"]), 0)
    return state


def _examples_only(state: dict[str, Any]) -> dict[str, Any]:
    """What still stands of a file whose stages are not today's."""
    # Radii ran from the largest down, so a point's last example holds at the most radii.
    inherited: dict[int, torch.Tensor] = state.get("inherited", {})
    for entry in _entries(state):
        broken = entry["broken"][entry["kept"]]
        inherited |= dict(zip(entry["points"][entry["broken"]].tolist(), entry["examples"][broken], strict=True))
    return state | {"entries": {}, "inherited": inherited}
