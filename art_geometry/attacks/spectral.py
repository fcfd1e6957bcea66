"""The spectral step as an ART attack."""

from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.capabilities import require_gradient
from art_geometry.adapter.network import Network
from art_geometry.attacks.base import Attack, Search
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.speedups import MixedPrecision
from art_geometry.search.spectral import spectral_step


class FisherSpectralAttack(Attack):
    """One step along the top eigenvector of the pullback Fisher metric, with the sign that gives the higher loss.

    It is exact up to 33 classes, and beyond that uses the 33 most probable. The arguments are as in `ATRMAttack`.
    """

    _passes_per_point, _chunks_itself = 10, False

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = np.inf,
        eps: float | np.ndarray = 0.3,
        *,
        targeted: bool = False,
        batch_size: int = 128,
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
        return lambda model, points: spectral_step(model.as_asked, points)
