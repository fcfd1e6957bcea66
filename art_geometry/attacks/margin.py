"""The margin search as an ART attack."""

from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.capabilities import require_gradient
from art_geometry.adapter.network import Network
from art_geometry.attacks.base import Attack, Search
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.speedups import MixedPrecision
from art_geometry.search.constrained import constrained_search
from art_geometry.search.margin import THROUGH, MarginSearch


class MarginAttack(Attack):
    """An untargeted search over each point's rival classes, which spends its passes where a flip is nearest.

    The scale of the logits and the number of classes do not affect it. It returns the first misclassified example
    it finds, or else the point of smallest margin. It relies on gradients; `evaluate` adds attacks that do not.
    The arguments are as in `ATRMAttack`.
    """

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = np.inf,
        eps: float | np.ndarray = 0.3,
        *,
        targeted: bool = False,
        batch_size: int = 500,
        mask: np.ndarray | None = None,
        constraints: Constraints | None = None,
        outputs: str = "auto",
        threshold: float | None = None,
        mixed_precision: MixedPrecision = "auto",
        verbose: bool = True,
        **unknown: Any,
    ) -> None:
        super().__init__(
            estimator,
            unknown,
            norm=norm,
            eps=eps,
            targeted=targeted,
            batch_size=batch_size,
            mask=mask,
            constraints=constraints,
            outputs=outputs,
            threshold=threshold,
            mixed_precision=mixed_precision,
            verbose=verbose,
        )

    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> Search:
        require_gradient(network)
        if isinstance(threat, ConstrainedThreat):
            return constrained_search
        return lambda model, points: MarginSearch(model, points).run(THROUGH)
