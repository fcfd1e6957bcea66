"""The search for each point's nearest example, as an ART attack."""

from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.capabilities import require_gradient
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network
from art_geometry.attacks.base import Attack, Search
from art_geometry.geometry import ThreatModel, vectors
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.runtime.speedups import MixedPrecision
from art_geometry.search.model import SearchModel
from art_geometry.search.nearest import NearestSearch
from art_geometry.search.stages import Found, Points


class MinimumNormAttack(Attack):
    """Returns each point's nearest misclassified example, or with `targeted`, its nearest one of the class in `y`.

    A point that is misclassified already, or that has no example, comes back unchanged. The attack relies on gradients;
    `robustness_curve` with no `eps` adds attacks that do not. The other arguments are as in `ATRMAttack`.

    Args:
        eps: The largest change to accept, or None for no limit. An array also sets the scale of each feature.
    """

    _can_target = True

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = 2,
        eps: float | np.ndarray | None = None,
        *,
        targeted: bool = False,
        batch_size: int = 500,
        mask: np.ndarray | None = None,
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
            outputs=outputs,
            threshold=threshold,
            mixed_precision=mixed_precision,
            verbose=verbose,
        )

    def _radius(self) -> Any:
        return 1.0 if self.eps is None else self.eps

    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> Search:
        return nearest_search(network, x, threat, targeted=self.targeted, limited=self.eps is not None)


def nearest_search(network: Network, x: np.ndarray, threat: ThreatModel, *, targeted: bool, limited: bool) -> Search:
    """With `limited`, an example must lie within one radius."""
    require_gradient(network)
    if isinstance(threat, ConstrainedThreat):
        raise ValueError("This search takes no constraints. evaluate lists a table's smallest valid changes.")
    decisions = Decisions(network, x)

    def search(model: SearchModel, points: Points) -> Found:
        found = NearestSearch(model, points, targeted=targeted).run(decisions.predictions)
        within = points.threat.contains(points.x, found.x_adv) | (not limited)
        return found._replace(x_adv=torch.where(vectors.per_row(within, points.x), found.x_adv, points.x))

    return search
