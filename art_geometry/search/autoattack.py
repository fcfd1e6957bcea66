"""The attacks of Croce and Hein's AutoAttack, one at a time, on tensors. Only this module imports pyautoattack."""

import logging
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from pyautoattack import AutoAttack

from art_geometry.geometry import ThreatModel
from art_geometry.runtime.randomness import seeded
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, Stage, StageKind
from art_geometry.search.unit_cube import UnitCube

LEAST_CLASSES_FOR_DLR, LEAST_CLASSES_FOR_TARGETS = 3, 4
_NORMS: dict[float, Any] = {1: "L1", 2: "L2", torch.inf: "Linf"}
# APGD logs zero gradients for each batch and target; the report says it once.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


class Member(NamedTuple):
    """`attribute` is the attack's name on pyautoattack's ensemble, and `passes` about what a survivor costs."""

    name: str
    kind: StageKind
    attribute: str
    passes: int
    loss: str = "ce"
    targeted: bool = False

    def stage(self, seed: int, *, randomized: bool = False) -> Stage:
        """The attack with the settings and the random draws that it has in the authors' ensemble."""
        return Stage(self.name, self.kind, partial(self._search, seed=seed, randomized=randomized))

    def _search(self, model: SearchModel, points: Points, *, seed: int, randomized: bool) -> Found:
        x, threat = points.x, points.threat
        cube: Any = UnitCube(model.as_asked, x, threat, padded=self is SQUARE)
        version: Any = "rand" if randomized else "standard"
        ensemble = AutoAttack(cube, eps=cube.eps, norm=_NORMS[threat.norm], seed=seed, version=version, device=x.device)
        ensemble.apgd.loss, ensemble.fab.targeted = self.loss, True
        attack = getattr(ensemble, self.attribute)
        attack.logger = _SILENT
        if self.targeted:
            attack.n_target_classes = min(attack.n_target_classes, model.nb_classes - 1)
        with seeded(seed), torch.no_grad():  # pyautoattack reseeds the global generators
            examples = _perturb_of(attack)(attack, cube.encode(x), points.labels)
        return Found(cube.decode(examples), failed=cube.failed)


APGD_CE = Member("APGD-CE", StageKind.GRADIENT, "apgd", passes=100)
APGD_DLR = Member("APGD-DLR", StageKind.GRADIENT, "apgd", passes=100, loss="dlr")
APGD_T = Member("APGD-T", StageKind.GRADIENT, "apgd_targeted", passes=900, targeted=True)
FAB_T = Member("FAB-T", StageKind.LAST_GRADIENT, "fab", passes=1800, targeted=True)
SQUARE = Member("Square", StageKind.BLACK_BOX, "square", passes=5000)


def covers(threat: ThreatModel) -> bool:
    """Whether AutoAttack can express this threat model."""
    return type(threat) is ThreatModel and threat.norm in _NORMS and bool(threat.radius.min() == threat.radius.max())


def members(nb_classes: int, randomized: bool) -> list[Member]:
    """The ensemble in its order."""
    untargeted = [APGD_DLR] if nb_classes >= LEAST_CLASSES_FOR_DLR else []
    if randomized:
        return [APGD_CE, *untargeted]
    return [APGD_CE, *([APGD_T] if nb_classes >= LEAST_CLASSES_FOR_TARGETS else untargeted), FAB_T, SQUARE]


def _perturb_of(attack: Any) -> Callable[..., torch.Tensor]:
    """`perturb` seeds CUDA too. Before CUDA has started, that would replace the caller's queued seed for good."""
    perturb = type(attack).perturb
    if torch.cuda.is_initialized():
        return perturb
    cpu_only = {
        "random": SimpleNamespace(manual_seed=torch.default_generator.manual_seed),
        "cuda": SimpleNamespace(random=SimpleNamespace(manual_seed=lambda seed: None)),
    }
    names = perturb.__globals__ | {"torch": SimpleNamespace(**vars(torch) | cpu_only)}
    return FunctionType(perturb.__code__, names, argdefs=perturb.__defaults__, closure=perturb.__closure__)
