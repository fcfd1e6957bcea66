"""The papers' experiments as data: networks, schedules, methods, and the figures that the papers print."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.attacks.atrm import ATRMAttack
from art_geometry.recipes import networks
from art_geometry.trainers.atrm import ATRMTrainer
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.distillation import DistillationTrainer
from art_geometry.trainers.isometry import PartialIsometryTrainer
from art_geometry.trainers.regularizers import FisherInformationTrainer, JacobianTrainer, VATTrainer


class Method(NamedTuple):
    """A row of a table. `tuned` names the one keyword of `trainer` that is chosen, starting from the values of `grid`.

    An `extra` row is neither a paper's nor a default of ours, and runs only when it is asked for. `ramp_if_small`
    gives the method a ramp on the small network, which PGD at its full radius would collapse.
    """

    title: str
    trainer: Callable[..., Trainer]
    tuned: str = ""
    grid: tuple[float, ...] = ()
    paper: tuple[float, ...] = ()
    uses_probes: bool = False
    extra: bool = False
    ramp_if_small: bool = False


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    probes: int | None = None
    train_points: int | None = None
    test_points: int | None = None


@dataclass(frozen=True)
class Study:
    """One set of trained models. `threats` are the (norm, eps) pairs that tuning scores; with none it scores error.

    `small_network` has the same kind of normalization as the paper's `network`. The small schedule trains it, and the
    reduced one tunes on it.
    """

    name: str
    data: str
    network: Callable[..., nn.Module]
    small_network: Callable[..., nn.Module]
    methods: dict[str, Method]
    full: Schedule
    reduced: Schedule
    small: Schedule
    threats: tuple[tuple[float, float], ...] = ()
    learning_rate: float = 1e-3
    one_cycle: bool = False
    augment: bool = False


_SMALL_WITH_BATCHNORM = partial(networks.small_net, batchnorm=True)
_AS_PRINTED: dict[str, Any] = {"max_iter": 1, "ramp": 0, "noisy_start": False}


def _isometry_with_pgd(classifier: PyTorchClassifier, **options: Any) -> Trainer:
    attack = ATRMAttack(classifier, eps=0.2, max_iter=10, num_random_init=1, metric="euclidean")
    return PartialIsometryTrainer(classifier, radius=5.6, condition="isometry", attack=attack, **options)


def _isometry_methods(
    radius: float, weights: tuple[float, ...], paper: Mapping[str, tuple[float, ...]]
) -> dict[str, Method]:
    return {
        "base": Method("BASE", Trainer, paper=paper["base"]),
        "iso": Method(
            "ISO",
            partial(PartialIsometryTrainer, radius=radius, condition="isometry"),
            "weight",
            weights,
            paper["iso"],
            uses_probes=True,
        ),
        "dist": Method("DIST", DistillationTrainer, "temperature", (5, 20, 100), paper["dist"]),
        "jac": Method("JAC", JacobianTrainer, "weight", (0.003, 0.01, 0.1), paper["jac"]),
        "fir": Method("FIR", FisherInformationTrainer, "weight", (1e-5, 1e-4, 1e-3), paper["fir"]),
    }


_ISO_DEFAULTS = Method("ISO, our defaults", PartialIsometryTrainer)
_PGD = partial(ATRMTrainer, eps=0.2, max_iter=10, metric="euclidean", ramp=0)

# The paper's Table 1 swaps its two radii. The figures here are clean, L2 1.5 and L-infinity 0.15.
_TABLE_1 = {
    "base": (99.01, 35.70, 10.38),
    "iso": (96.51, 43.38, 22.15),
    "dist": (98.81, 35.35, 9.63),
    "jac": (98.95, 38.74, 13.30),
    "fir": (98.84, 1.68, 0.03),
}
ISO_MNIST = Study(
    "iso-mnist",
    "mnist",
    networks.lenet,
    networks.small_net,
    _isometry_methods(5.6, (50, 100, 200), _TABLE_1)
    | {
        "at": Method("AT", _PGD, "eps_step", (0.025, 0.05, 0.1), (98.98, 73.34, 95.43), ramp_if_small=True),
        "bound": Method(
            "ISO, bound",
            partial(PartialIsometryTrainer, radius=5.6, condition="printed-bound"),
            "weight",
            (50, 100, 200),
            uses_probes=True,
        ),
        "iso-at": Method("ISO + AT", _isometry_with_pgd, "weight", (3, 10, 30), uses_probes=True, extra=True),
        "iso-defaults": _ISO_DEFAULTS,
        "atrm-auto": Method("ATRM, our defaults", partial(ATRMTrainer, eps=0.2)),
    },
    full=Schedule(epochs=30, batch_size=64),
    reduced=Schedule(epochs=5, batch_size=64, probes=1, test_points=1000),
    small=Schedule(epochs=3, batch_size=100, probes=1, test_points=1000),
    threats=((2, 1.5), (np.inf, 0.15)),
)

_TABLE_2 = {
    "base": (92.93, 2.49, 0.47),
    "iso": (76.86, 40.17, 39.68),
    "dist": (84.96, 7.54, 3.35),
    "jac": (86.17, 8.56, 3.66),
    "fir": (89.98, 9.74, 4.05),
}
_FGSM = partial(ATRMTrainer, metric="euclidean", **_AS_PRINTED)
# The paper gives no schedule and no radius for CIFAR-10: these are its MNIST schedule and three quarters of the spread.
ISO_CIFAR10 = Study(
    "iso-cifar10",
    "cifar10",
    networks.densenet121,
    _SMALL_WITH_BATCHNORM,
    _isometry_methods(10.5, (20, 60, 200), _TABLE_2)
    | {
        "at": Method("AT", _FGSM, "eps", (2 / 255, 4 / 255, 8 / 255), (80.78, 68.82, 66.61)),
        "iso-defaults": _ISO_DEFAULTS,
        "atrm-auto": Method("ATRM, our defaults", partial(ATRMTrainer, eps=8 / 255)),
    },
    full=Schedule(epochs=30, batch_size=64),
    reduced=Schedule(epochs=2, batch_size=64, probes=1, train_points=5000, test_points=200),
    small=Schedule(epochs=4, batch_size=100, probes=1, test_points=500),
    threats=((np.inf, 4 / 255), (np.inf, 8 / 255)),
)


def _atrm_methods(radii: tuple[float, ...], steps: tuple[float, ...], errors: tuple[float, ...]) -> dict[str, Method]:
    """`errors` are the paper's for its baseline, L-infinity, L2 and ATRM rows, then VAT and RPT if it has them."""
    paper = [(error,) for error in errors] + [()] * 2
    one_step = partial(ATRMTrainer, norm=2, max_iter=1)
    return {
        "base": Method("Baseline", Trainer, paper=paper[0]),
        "linf": Method("L-infinity adversarial training", _FGSM, "eps", steps, paper[1]),
        "l2": Method("L2 adversarial training", partial(_FGSM, norm=2), "eps", radii, paper[2]),
        "atrm": Method("ATRM", partial(ATRMTrainer, norm=2, **_AS_PRINTED), "eps", radii, paper[3]),
        "vat": Method("VAT", VATTrainer, "eps", radii, paper[4]),
        "rpt": Method("RPT", partial(VATTrainer, power_steps=0), "eps", radii, paper[5]),
        "atrm-defaults": Method("ATRM, ramp and noisy start", one_step, "eps", radii, extra=True),
        "atrm-auto": Method("ATRM, our defaults", partial(ATRMTrainer, norm=2), "eps", radii),
    }


# ATRM names no optimizer, and a schedule only for MNIST. Its radii for colour images, 1 to 10, are taken to be in
# standardized units; those here are for pixels in [0, 1].
_atrm_study = partial(
    Study,
    full=Schedule(epochs=500, batch_size=32),
    small=Schedule(epochs=5, batch_size=100),
    learning_rate=3e-3,
    one_cycle=True,
)
_COLOUR = (0.25, 0.5, 1.25), (1 / 255, 2 / 255, 4 / 255)
ATRM_MNIST = _atrm_study(
    "atrm-mnist",
    "mnist",
    networks.conv_small,
    _SMALL_WITH_BATCHNORM,
    _atrm_methods((0.5, 1, 2), (0.025, 0.05, 0.1), (0.32, 0.30, 0.26, 0.22, 0.72, 0.82)),
    reduced=Schedule(epochs=10, batch_size=64),
)
ATRM_CIFAR10 = _atrm_study(
    "atrm-cifar10",
    "cifar10",
    networks.conv_large,
    _SMALL_WITH_BATCHNORM,
    _atrm_methods(*_COLOUR, (6.76, 6.35, 5.82, 5.35, 5.81, 6.25)),
    reduced=Schedule(epochs=2, batch_size=64, train_points=5000, test_points=2000),
    augment=True,
)
ATRM_SVHN = _atrm_study(
    "atrm-svhn",
    "svhn",
    networks.conv_large,
    _SMALL_WITH_BATCHNORM,
    _atrm_methods(*_COLOUR, (2.09, 1.95, 1.82, 1.56)),
    reduced=Schedule(epochs=2, batch_size=64, train_points=5000, test_points=2000),
)
