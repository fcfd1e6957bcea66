"""Standard AutoAttack as an ART attack."""

import warnings
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.capabilities import require_independent_rows
from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network
from art_geometry.attacks.base import Attack, Search
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.arguments import require_integer
from art_geometry.runtime.randomness import draw_seed
from art_geometry.runtime.speedups import MixedPrecision
from art_geometry.search import autoattack
from art_geometry.search.constrained import stages_for_constraints
from art_geometry.search.ensemble import full_ensemble
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, attempt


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
            seed=seed,
        )

    def _check_params(self) -> None:
        super()._check_params()
        if self.seed is not None:
            require_integer("seed", self.seed, 0)

    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> Search:
        if not autoattack.covers(threat):
            warnings.warn(
                "AutoAttack cannot express this mask, constraint, eps or norm, so the margin and window searches "
                "run in its place. Do not report the result as AutoAttack's.",
                stacklevel=3,
            )
        require_independent_rows(network)
        decisions, seed = Decisions(network, x), draw_seed() if self.seed is None else self.seed
        if decisions.randomized:
            warnings.warn(
                "The classifier is randomized, so gradients are averaged over draws, margin and window searches join "
                "AutoAttack's randomized version, and an example need only be misclassified in over a tenth of draws.",
                stacklevel=3,
            )
        ensemble = full_ensemble(network.nb_classes, threat, seed, randomized=decisions.random_model)

        def search(model: SearchModel, points: Points) -> Found:
            x_adv, failed = points.x.cpu().numpy().copy(), np.zeros(len(points.x), bool)
            standing = np.flatnonzero(~decisions.verdicts(x_adv, points.labels.cpu().numpy())[0])
            for stage in [*stages_for_constraints(threat), *ensemble.stages] if threat.radius.any() else []:
                if len(standing):
                    result = attempt(stage, model, points[standing], decisions.verdicts)
                    failed[standing] = (failed[standing] | result.failed) & ~result.broken
                    x_adv[standing[result.broken]] = result.examples[result.broken]
                    standing = standing[~result.broken]
            return Found(torch.from_numpy(x_adv), failed=torch.from_numpy(failed))

        return search
