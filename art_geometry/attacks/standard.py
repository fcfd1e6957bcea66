"""Standard AutoAttack as an ART attack."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.adapter.options import require_integer
from art_geometry.attacks import autoattack
from art_geometry.attacks.base import Attack, BatchSearch, Found
from art_geometry.attacks.ensemble import full_ensemble
from art_geometry.geometry import ThreatModel
from art_geometry.runtime.modes import draw_seed


class StandardAutoAttack(Attack):
    """Croce and Hein's standard ensemble: APGD-CE, APGD-T, FAB-T and Square. ART's `AutoAttack` is a weaker one.

    A point that survives comes back unchanged. AutoAttack cannot express a mask, an eps array or a norm other than
    1, 2 and infinity; for those it warns and runs this library's own searches. The other arguments are as in
    `ATRMAttack`.

    Args:
        seed: The attacks' seed. None draws one from torch's generator.
    """

    attack_params = [*Attack.attack_params, "seed"]  # noqa: RUF012
    seed: int | None

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = np.inf,
        eps: float | np.ndarray = 0.3,
        *,
        targeted: bool = False,
        batch_size: int = 250,
        seed: int | None = None,
        mask: np.ndarray | None = None,
        outputs: str = "auto",
        threshold: float | None = None,
        verbose: bool = True,
        **unknown: Any,
    ) -> None:
        given = locals()
        super().__init__(estimator, unknown, **{name: given[name] for name in self.attack_params})

    def _check_params(self) -> None:
        super()._check_params()
        if self.seed is not None:
            require_integer("seed", self.seed, 0)

    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> BatchSearch:
        if not autoattack.covers(threat):
            warnings.warn(
                "AutoAttack cannot express this mask, eps or norm, so the margin and window searches run in its "
                "place. Do not report the result as AutoAttack's.",
                stacklevel=3,
            )
        stages = full_ensemble(network, threat, draw_seed() if self.seed is None else self.seed)

        def is_right(points: Tensor, labels: Tensor) -> Tensor:
            return network.labels(network.predict(points.cpu().numpy())) == labels

        def search(batch: Tensor, labels: Tensor, rows: slice) -> Found:
            x_adv, failed = batch.clone(), torch.zeros_like(labels, dtype=torch.bool)
            standing = is_right(batch, labels).nonzero()[:, 0]
            for stage in stages if threat.radius.any() else []:
                if len(standing):
                    own = threat[rows][standing]
                    found = stage.search(batch[standing], labels[standing], own)
                    candidates = own.project(batch[standing], found.x_adv)
                    right = is_right(candidates, labels[standing])
                    failed[standing] |= False if found.failed is None else found.failed
                    x_adv[standing[~right]], failed[standing[~right]] = candidates[~right], False
                    standing = standing[right]
            return Found(x_adv, failed=failed)

        return search
