"""ATRM as an ART attack."""

from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier
from art.summary_writer import SummaryWriter
from torch import Tensor

from art_geometry.adapter.capabilities import require_atrm_derivatives
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import check_eps_step, step_in_radii
from art_geometry.attacks.base import Attack, Search
from art_geometry.attacks.minimum_norm import nearest_search
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constraints import Constraints
from art_geometry.runtime.arguments import require_choice
from art_geometry.runtime.speedups import MixedPrecision
from art_geometry.search.atrm import ATRMOptions, ATRMSearch
from art_geometry.search.constrained import relaxing
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points


class ATRMAttack(Attack):
    """Steepest ascent of each sample's cross-entropy, under a metric made from its curvature.

    A drop-in for `ProjectedGradientDescent`, and with ``max_iter=1`` for `FastGradientMethod`. With several steps or
    restarts it returns each sample's best iterate. To measure robustness, use `evaluate`.

    Args:
        estimator: The classifier to attack.
        norm: `np.inf`, "inf" or any number from 1.
        eps: The ball's radius in raw input units: a number, or an array per sample or per feature.
        eps_step: The step's length. None is eps for one step, else ``2.5 * eps / max_iter``.
        max_iter: The number of steps. The paper takes one. With more, the attack is never weaker than PGD: it takes
            that many gradient steps, and a fifth as many long steps under the metric, and keeps the best point.
        targeted: Move towards the classes in `y`.
        num_random_init: The number of random starts in the ball; 0 starts at the input.
        batch_size: The most samples attacked together. Apart from rounding, it does not change the result.
        metric: "bfgs" is the paper's Algorithm 2, "hessian" its Eq. 14, and "euclidean" the plain gradient.
        sigma: The radius of the Riemannian ball (Eq. 16), with inputs in units of their range. `eps` still caps.
        mask: Zero on the features that must not change, shared or per sample.
        constraints: One-way, integer and one-hot columns, or a pixel grid, which every example obeys.
        decay: Momentum, as in ART's PGD.
        damping: For "hessian", the multiple of the top eigenvalue that is added to the singular ``|H|``.
        lanczos_steps: For "hessian", the Hessian-vector products per step. For a ReLU network with c classes, c - 1
            are exact; for any network, as many as it has input features.
        minimal: As in `FastGradientMethod`, return the smallest change up to eps. `MinimumNormAttack` finds it.
        outputs: "logits", "log_probabilities" or "probabilities", where "auto" mistakes what the model returns.
        threshold: The probability of class 1 above which a binary model predicts it. None is 0.5.
        mixed_precision: "auto" searches in bfloat16 where that is native, quicker and close to the plain gradient,
            and finishes in full precision near the boundary. True asks for it on any size of job, and False never.
        summary_writer: As in ART. It receives each step's ascent direction as the gradient.
        verbose: Show a progress bar.
    """

    attack_params = [  # noqa: RUF012
        *Attack.attack_params,
        *("eps_step", "max_iter", "num_random_init", "metric", "sigma", "decay", "damping", "lanczos_steps"),
        *("minimal", "summary_writer"),
    ]
    _can_target, _chunks_itself = True, False
    eps_step: Any
    minimal: bool

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = np.inf,
        eps: float | np.ndarray = 0.3,
        eps_step: float | np.ndarray | None = None,
        *,
        max_iter: int = 100,
        targeted: bool = False,
        num_random_init: int = 0,
        batch_size: int = 128,
        metric: str = "bfgs",
        sigma: float | None = None,
        mask: np.ndarray | None = None,
        constraints: Constraints | None = None,
        decay: float | None = None,
        damping: float = ATRMOptions.damping,
        lanczos_steps: int = ATRMOptions.lanczos_steps,
        minimal: bool = False,
        outputs: str = "auto",
        threshold: float | None = None,
        mixed_precision: MixedPrecision = "auto",
        summary_writer: str | bool | SummaryWriter = False,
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
            minimal=minimal,
            outputs=outputs,
            threshold=threshold,
            mixed_precision=mixed_precision,
            verbose=verbose,
            eps_step=eps_step,
            max_iter=max_iter,
            num_random_init=num_random_init,
            metric=metric,
            sigma=sigma,
            decay=decay,
            damping=damping,
            lanczos_steps=lanczos_steps,
            summary_writer=summary_writer,
        )

    def _check_params(self) -> None:
        super()._check_params()
        require_choice("minimal", self.minimal, (False, True))
        check_eps_step(self.eps_step)
        self._passes_per_point = ATRMOptions.of(self).passes

    def _prepare(self, network: Network, x: np.ndarray, threat: ThreatModel) -> Search:
        if self.minimal:
            return nearest_search(network, x, threat, targeted=self.targeted, limited=True)
        options, writer = ATRMOptions.of(self), self.summary_writer
        require_atrm_derivatives(network, options.metric)
        step = step_in_radii(network, x.shape, self, self._schema)

        def search(model: SearchModel, points: Points) -> Found:
            def observe(iteration: int, x_adv: Tensor, direction: Tensor) -> None:
                writer.update(
                    batch_id=int(points.rows[0]),
                    global_step=iteration,
                    grad=direction.cpu().numpy(),
                    estimator=self.estimator,
                    x=x_adv.cpu().numpy(),
                    y=np.eye(network.nb_classes, dtype=np.float32)[points.labels.cpu().numpy()],
                    targeted=self.targeted,
                )

            own_step = step if step is None or len(step) == 1 else step[network.labels(points.rows)]
            return ATRMSearch(model, options, points, own_step).run(writer and observe)

        return relaxing(search)
