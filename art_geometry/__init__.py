"""Information-geometric attacks, training and evaluation for ART's PyTorch classifiers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names load on first use: importing torch and ART takes seconds, and `art-geometry --help` needs neither.
_HOMES = {
    "ATRMAttack": "attacks.atrm",
    "FisherSpectralAttack": "attacks.spectral",
    "MarginAttack": "attacks.margin",
    "MinimumNormAttack": "attacks.minimum_norm",
    "StandardAutoAttack": "attacks.standard",
    "Trainer": "trainers.base",
    "ATRMTrainer": "trainers.atrm",
    "PartialIsometryTrainer": "trainers.isometry",
    "DistillationTrainer": "trainers.distillation",
    "FisherInformationTrainer": "trainers.regularizers",
    "JacobianTrainer": "trainers.regularizers",
    "VATTrainer": "trainers.regularizers",
    "TRADESTrainer": "trainers.trades",
    "TrainingWarning": "trainers.alarms",
    "atrm_examples": "search.training_examples",
    "evaluate": "evaluation.api",
    "robustness_curve": "evaluation.api",
    "certify": "evaluation.certifying",
    "Constraints": "geometry.constraints",
    "profile": "evaluation.profiles",
    "compare": "reporting.comparison",
    "Certificates": "reporting.certificates",
    "Comparison": "reporting.comparison",
    "Gate": "reporting.gates",
    "Profile": "reporting.profile",
    "Report": "reporting.report",
    "RobustnessCurve": "reporting.curve",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from art_geometry import geometry as geometry
    from art_geometry.attacks.atrm import ATRMAttack as ATRMAttack
    from art_geometry.attacks.margin import MarginAttack as MarginAttack
    from art_geometry.attacks.minimum_norm import MinimumNormAttack as MinimumNormAttack
    from art_geometry.attacks.spectral import FisherSpectralAttack as FisherSpectralAttack
    from art_geometry.attacks.standard import StandardAutoAttack as StandardAutoAttack
    from art_geometry.evaluation.api import evaluate as evaluate
    from art_geometry.evaluation.api import robustness_curve as robustness_curve
    from art_geometry.evaluation.certifying import certify as certify
    from art_geometry.evaluation.profiles import profile as profile
    from art_geometry.geometry.constraints import Constraints as Constraints
    from art_geometry.reporting.certificates import Certificates as Certificates
    from art_geometry.reporting.comparison import Comparison as Comparison
    from art_geometry.reporting.comparison import compare as compare
    from art_geometry.reporting.curve import RobustnessCurve as RobustnessCurve
    from art_geometry.reporting.gates import Gate as Gate
    from art_geometry.reporting.profile import Profile as Profile
    from art_geometry.reporting.report import Report as Report
    from art_geometry.search.training_examples import atrm_examples as atrm_examples
    from art_geometry.trainers.alarms import TrainingWarning as TrainingWarning
    from art_geometry.trainers.atrm import ATRMTrainer as ATRMTrainer
    from art_geometry.trainers.base import Trainer as Trainer
    from art_geometry.trainers.distillation import DistillationTrainer as DistillationTrainer
    from art_geometry.trainers.isometry import PartialIsometryTrainer as PartialIsometryTrainer
    from art_geometry.trainers.regularizers import FisherInformationTrainer as FisherInformationTrainer
    from art_geometry.trainers.regularizers import JacobianTrainer as JacobianTrainer
    from art_geometry.trainers.regularizers import VATTrainer as VATTrainer
    from art_geometry.trainers.trades import TRADESTrainer as TRADESTrainer
else:

    def __getattr__(name: str) -> Any:
        if name == "geometry":
            return import_module(f"{__name__}.geometry")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "geometry"]
