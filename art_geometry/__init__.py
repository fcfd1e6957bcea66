"""Information-geometric attacks, training and evaluation for ART's PyTorch classifiers."""

# Importing torch and ART takes seconds, and `art-geometry --help` needs neither.
lazy from art_geometry import geometry as geometry
lazy from art_geometry.attacks.atrm import ATRMAttack
lazy from art_geometry.attacks.margin import MarginAttack
lazy from art_geometry.attacks.minimum_norm import MinimumNormAttack
lazy from art_geometry.attacks.spectral import FisherSpectralAttack
lazy from art_geometry.attacks.standard import StandardAutoAttack
lazy from art_geometry.evaluation.api import evaluate, robustness_curve
lazy from art_geometry.evaluation.certifying import certify
lazy from art_geometry.evaluation.profiles import profile
lazy from art_geometry.geometry.constraints import Constraints
lazy from art_geometry.reporting.certificates import Certificates
lazy from art_geometry.reporting.comparison import Comparison, compare
lazy from art_geometry.reporting.curve import RobustnessCurve
lazy from art_geometry.reporting.gates import Gate
lazy from art_geometry.reporting.profile import Profile
lazy from art_geometry.reporting.report import Report
lazy from art_geometry.search.training_examples import atrm_examples
lazy from art_geometry.trainers.alarms import TrainingWarning
lazy from art_geometry.trainers.atrm import ATRMTrainer
lazy from art_geometry.trainers.base import Trainer
lazy from art_geometry.trainers.distillation import DistillationTrainer
lazy from art_geometry.trainers.isometry import PartialIsometryTrainer
lazy from art_geometry.trainers.regularizers import FisherInformationTrainer, JacobianTrainer, VATTrainer
lazy from art_geometry.trainers.trades import TRADESTrainer

__version__ = "0.2.0"
__all__ = [
    "ATRMAttack",
    "ATRMTrainer",
    "Certificates",
    "Comparison",
    "Constraints",
    "DistillationTrainer",
    "FisherInformationTrainer",
    "FisherSpectralAttack",
    "Gate",
    "JacobianTrainer",
    "MarginAttack",
    "MinimumNormAttack",
    "PartialIsometryTrainer",
    "Profile",
    "Report",
    "RobustnessCurve",
    "StandardAutoAttack",
    "TRADESTrainer",
    "Trainer",
    "TrainingWarning",
    "VATTrainer",
    "atrm_examples",
    "certify",
    "compare",
    "evaluate",
    "profile",
    "robustness_curve",
]
