"""Training with the partial-isometry penalty."""

import warnings
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.art_attacks import check_attack
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import non_negative, per_feature, radii, threat_model
from art_geometry.geometry.bound import NOISE_PER_RADIUS, noise_deviation, weight_per_squared_radius
from art_geometry.geometry.penalties import IsometryPenalty
from art_geometry.runtime.arguments import require_choice, require_number
from art_geometry.trainers.adversarial import ATRMExamples, examples_from
from art_geometry.trainers.base import Trainer
from art_geometry.trainers.batches import Source
from art_geometry.trainers.isometry_objective import IsometryObjective, IsometryTerm
from art_geometry.trainers.noise import Noise
from art_geometry.trainers.objective import Objective
from art_geometry.trainers.options import is_auto
from art_geometry.trainers.spread import EPS_PER_RADIUS, class_reach, natural_radii, spread
from art_geometry.trainers.trainee import Trainee

_LEAST_RADIUS_PER_EPS, _MOST_RADIUS_PER_EPS = 3, 6
_NOISE_PER_EPS = 4
# For the two conditions that are as the paper prints them.
_RADIUS_PER_SPREAD, _LEAST_SAFE_RADIUS_PER_SPREAD = 0.75, 0.5
_MOST_EXACT_CLASSES = 20


class PartialIsometryTrainer(Trainer):
    """Bounds how fast the prediction changes around each input, in the Fisher metric. It needs no adversarial examples.

    Args:
        classifier: The classifier to train in place.
        eps: The L2 radius to defend, in raw input units: a number, or an array per feature or per training sample.
            None takes the radius from the data alone.
        noise: The standard deviation of the Gaussian noise on each input, shaped as `eps` may be. "auto" follows from
            `eps` or the radius, and is 0 for the printed conditions.
        radius: The paper's epsilon, in place of `eps`: an L2 length, or an array of semi-axes per feature. It is
            several times an attack's radius. "auto" follows from the distance between classes.
        weight: The paper's lambda. "auto" follows from the radius. 0 is training on noise alone.
        probes: None is exact, and an integer is as in `geometry.isometry_penalty`. "auto" is one pull-back; for the
            printed conditions it is exact up to 20 classes.
        condition: "bound" is the form of `geometry.isometry_loss`. "isometry" is Eq. 24 and "printed-bound" is
            Proposition 2, both as the paper prints them and with their true gradients.
        matrix_norm: "fro" or "spectral", for Eq. 24.
        attack: Any untargeted ART attack, to train on its examples too.
        mask: Zero on the features that an attacker cannot change. The penalty, the noise and the attack leave them.
        ratio: With `attack`, the share of each batch that is replaced by adversarial examples.
        ramp: The epochs over which the noise and the attack's perturbations grow from zero.
        outputs: As in `Trainer`.
        threshold: As in `Trainer`.

    Attributes:
        radius_: The radius of the latest run.
        noise_: Its noise.
        weight_: Its weight.
    """

    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: float | np.ndarray | None = None,
        noise: float | np.ndarray | str = "auto",
        radius: float | np.ndarray | str = "auto",
        weight: float | str = "auto",
        probes: int | str | None = "auto",
        condition: str = "bound",
        matrix_norm: str = "fro",
        attack: EvasionAttack | None = None,
        mask: np.ndarray | None = None,
        ratio: float = 1.0,
        ramp: float = 1.0,
        outputs: str = "auto",
        threshold: float | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(classifier, outputs=outputs, threshold=threshold, **unknown)
        self.eps, self.noise, self.radius, self.weight = eps, noise, radius, weight
        self.probes, self.condition, self.matrix_norm = probes, condition, matrix_norm
        self.attack, self.mask, self.ratio, self.ramp = attack, mask, ratio, ramp
        self._check_arguments()

    def _check_arguments(self) -> None:
        require_choice("condition", self.condition, ("bound", "isometry", "printed-bound"))
        if self.eps is not None:
            if not non_negative(self.eps, "eps").any():
                raise ValueError("eps must be positive, or None.")
            if self._as_printed or not is_auto(self.radius):
                raise ValueError("eps sets the radius of condition='bound'. Pass no radius and no other condition.")
        if not is_auto(self.radius) and not non_negative(self.radius, "radius").any():
            raise ValueError("radius must be positive, or 'auto'.")
        if not is_auto(self.noise):
            non_negative(self.noise, "noise")
        if not is_auto(self.weight):
            require_number("weight", self.weight)
        if self.attack is not None:
            check_attack(self.attack, "attack")
        require_number("ratio", self.ratio, positive=True, at_most=1)
        require_number("ramp", self.ramp)
        self._isometry_penalty()

    @property
    def _as_printed(self) -> bool:
        return self.condition != "bound"

    def _isometry_penalty(self) -> IsometryPenalty:
        probes: Any = self.probes
        if is_auto(probes):
            probes = 0 if not self._as_printed else None if self.classifier.nb_classes <= _MOST_EXACT_CLASSES else 1
        return IsometryPenalty(probes, self.condition.removeprefix("printed-"), self.matrix_norm)

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self._as_printed and is_auto(self.noise):  # spelled as in checkpoints of format version 1
            del settings["eps"], settings["noise"]
            settings["condition"] = self._isometry_penalty().condition
        return settings

    def _objective(self, trainee: Trainee, source: Source) -> Objective:
        network, shape, schema = trainee.network, source.shape, source.schema
        axes = self._radii(network, source)
        deviation = self._deviation(axes, source)
        self.radius_, self.noise_, self.weight_ = _compact(axes), _compact(deviation), self._weight(axes, source)

        movable = None if self.mask is None else radii(network, 1.0, "mask", self.mask, shape, schema)
        term = IsometryTerm(self._isometry_penalty(), network.tensor(axes), movable, self.weight_, self._as_printed)
        objective = IsometryObjective(trainee, term)
        eps = EPS_PER_RADIUS * axes if self.eps is None else self.eps
        objective.threat = threat_model(network, shape, 2, eps, self.mask, schema)
        if deviation.any():
            objective.noise = Noise(network, radii(network, deviation, "noise", self.mask, shape, schema), self.ramp)
        if self.attack is not None:
            objective.examples = examples_from(self.attack, trainee, source, self.ratio, self.ramp, movable)
        if isinstance(objective.examples, ATRMExamples):
            objective.threat = objective.examples.threat
        return objective

    def _radii(self, network: Network, source: Source) -> np.ndarray:
        if self.eps is not None:
            eps = _per_feature(self.eps, "eps", source)
            if not eps.reshape(len(eps), -1).any(1).all():
                raise ValueError("eps must be positive for every training sample. To spare one, use mask.")
            reach = class_reach(source, eps.mean(0, keepdims=True))
            return eps * np.clip(reach, _LEAST_RADIUS_PER_EPS, _MOST_RADIUS_PER_EPS)
        if is_auto(self.radius):
            axes = _RADIUS_PER_SPREAD * spread(network, source) if self._as_printed else natural_radii(network, source)
            if not axes.any():
                raise ValueError("All training inputs are equal, so the radius cannot be taken from them.")
            return axes
        axes = _per_feature(self.radius, "radius", source)
        if self.condition == "isometry":
            _warn_if_small(axes, spread(network, source))
        return axes

    def _deviation(self, axes: np.ndarray, source: Source) -> np.ndarray:
        if not is_auto(self.noise):
            return _per_feature(self.noise, "noise", source)
        if self._as_printed:
            return np.zeros_like(axes)
        length = NOISE_PER_RADIUS * axes if self.eps is None else _NOISE_PER_EPS * _per_feature(self.eps, "eps", source)
        return length * noise_deviation(source.preview[0].size)

    def _weight(self, axes: np.ndarray, source: Source) -> float:
        if not is_auto(self.weight):
            return float(self.weight)
        squared_radius, classes = float(np.mean(axes**2)), self.classifier.nb_classes
        if not self._as_printed:
            return squared_radius * weight_per_squared_radius(classes, source.preview[0].size)
        # Measured best at ten classes. With more, the norm grows as sqrt(m); with fewer, tables lose clean accuracy.
        m = classes - 1
        return squared_radius * m**2 * 0.025 * min(m / 9, (9 / m) ** 0.5)


def _per_feature(value: Any, name: str, source: Source) -> np.ndarray:
    return per_feature(source.schema.by_position(value, name), name, source.shape).astype(np.float64)


def _compact(values: np.ndarray) -> float | np.ndarray:
    """A number if all are equal, and otherwise an array with a batch axis only if rows differ."""
    if values.min() == values.max():
        return float(values.max())
    return values[0] if len(values) == 1 else values


def _warn_if_small(axes: np.ndarray, data_axes: np.ndarray) -> None:
    share = np.sqrt(np.mean((axes / data_axes) ** 2)) if data_axes.any() else np.inf
    if share < _LEAST_SAFE_RADIUS_PER_SPREAD:
        warnings.warn(
            f"radius is {share:.2f} of the training data's spread. Under {_LEAST_SAFE_RADIUS_PER_SPREAD} the penalty "
            "enlarges the Jacobian, which can leave the model less robust than plain training. Use radius='auto' or "
            "condition='bound'.",
            stacklevel=6,
        )
