"""The one-step spectral attack of Zhao et al. (2019)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.capabilities import require_gradient
from art_geometry.adapter.network import Network
from art_geometry.attacks.base import Attack, BatchSearch, Found
from art_geometry.geometry import ThreatModel, rows
from art_geometry.geometry.fisher import top_fisher_direction
from art_geometry.geometry.jacobians import Linearization
from art_geometry.geometry.simplex import error_log_odds

_MOST_RIVALS = 32


class FisherSpectralAttack(Attack):
    """One step along the top eigenvector of the pullback Fisher metric, with the sign that gives the higher loss.

    It is exact up to 33 classes, and beyond that uses the 33 most probable. The arguments are as in `ATRMAttack`.
    """

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = np.inf,
        eps: float | np.ndarray = 0.3,
        *,
        targeted: bool = False,
        batch_size: int = 128,
        mask: np.ndarray | None = None,
        outputs: str = "auto",
        threshold: float | None = None,
        verbose: bool = True,
        **unknown: Any,
    ) -> None:
        given = locals()
        super().__init__(estimator, unknown, **{name: given[name] for name in self.attack_params})

    def _rows_per_search(self, network: Network) -> int:
        return min(self.batch_size, network.rows_per_pass())

    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> BatchSearch:
        require_gradient(network)
        return lambda batch, labels, index: spectral_step(network, batch, labels, threat[index])


def spectral_step(network: Network, x: Tensor, labels: Tensor, threat: ThreatModel) -> Found:
    direction = top_fisher_direction(Linearization(network.logits, x), rows.rescaled(threat.radius), _MOST_RIVALS)
    size = rows.length(direction, torch.inf)
    ahead, behind = (threat.project(x, x + threat.ascent(x, sign * direction.nan_to_num(0))) for sign in (1, -1))
    with torch.no_grad():
        forwards = error_log_odds(network(ahead), labels) >= error_log_odds(network(behind), labels)
    flat = (size == 0) & (rows.length(threat.radius, torch.inf) > 0)
    return Found(torch.where(rows.per_row(forwards, x), ahead, behind), None, ~size.isfinite(), flat)
