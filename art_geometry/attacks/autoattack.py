"""The attacks of Croce and Hein's AutoAttack, one at a time, on tensors. Only this module imports pyautoattack."""

from __future__ import annotations

import logging
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import scalar_eps
from art_geometry.attacks.base import Found
from art_geometry.attacks.unit_cube import UnitCube
from art_geometry.geometry import ThreatModel
from art_geometry.runtime.modes import seeded

_NORMS: dict[float, Any] = {1: "L1", 2: "L2", torch.inf: "Linf"}
# APGD logs zero gradients for each batch and target; the report says it once.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


def covers(threat: ThreatModel) -> bool:
    """Whether AutoAttack can express this threat model."""
    return threat.norm in _NORMS and scalar_eps(threat) is not None


def members(nb_classes: int, *, randomized: bool = False) -> list[str]:
    """The ensemble in its order. The DLR loss needs three classes, and its targeted form four."""
    untargeted_dlr = ["APGD-DLR"] * (nb_classes > 2)
    if randomized:
        return ["APGD-CE", *untargeted_dlr]
    return ["APGD-CE", *(["APGD-T"] if nb_classes > 3 else untargeted_dlr), "FAB-T", "Square"]


def run_member(
    name: str, network: Network, x: Tensor, labels: Tensor, threat: ThreatModel, seed: int, *, randomized: bool = False
) -> Found:
    """One attack, with the settings and the random draws that it has in the authors' ensemble."""
    cube = UnitCube(network, x, threat, padded=name == "Square")
    version: Any = "rand" if randomized else "standard"
    model: Any = cube
    ensemble = AutoAttack(model, eps=cube.eps, norm=_NORMS[threat.norm], seed=seed, version=version, device=x.device)
    attack = {"APGD-T": ensemble.apgd_targeted, "FAB-T": ensemble.fab, "Square": ensemble.square}.get(
        name, ensemble.apgd
    )
    ensemble.apgd.loss, ensemble.fab.targeted = "dlr" if name == "APGD-DLR" else "ce", True
    attack.logger = _SILENT
    if name in ("APGD-T", "FAB-T"):
        attack.n_target_classes = min(attack.n_target_classes, network.nb_classes - 1)
    # On a random model the last misclassified iterate is a lucky draw; the one of highest loss is not.
    options = {"best_loss": True} if randomized else {}
    with seeded(seed), torch.no_grad():  # pyautoattack reseeds the global generators
        return Found(cube.decode(attack.perturb(cube.encode(x), labels, **options)), failed=cube.failed)
