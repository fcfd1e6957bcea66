"""The sequential test behind a smoothing certificate (Cohen et al. 2019; Voracek 2024).

A class that wins a share p > Phi(r / sigma) of the noisy votes at a point wins the vote everywhere within r of it.
After h hits in t draws, the evidence against a share q is

    W(q) = Beta(h + 1/2, t - h + 1/2) / (pi q^h (1 - q)^(t - h))

W(p) is a martingale that starts at 1. By Ville's inequality, its chance of ever reaching 1 / alpha is at most alpha.
A false certificate needs p <= q < h / t, where W(p) >= W(q). So one alpha covers every look and every radius.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, log_ndtr, ndtr

from art_geometry.runtime.arguments import require_integer, require_number


@dataclass(frozen=True)
class SequentialTest:
    radii: np.ndarray
    sigma: float
    alpha: float
    max_draws: int

    def __post_init__(self) -> None:
        require_number("sigma", self.sigma, positive=True)
        require_number("alpha", self.alpha, positive=True, at_most=0.5)
        require_integer("max_draws", self.max_draws)
        within_reach = self.decide(np.array([self.max_draws]), self.max_draws)[0][0]
        if not within_reach.all():
            raise ValueError(
                f"Even if all of {self.max_draws:,} draws were right, they could not certify a radius of "
                f"{self.radii[~within_reach].min():g} at sigma {self.sigma:g}. Raise sigma or max_draws."
            )

    def decide(self, hits: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
        """For each point and radius, whether the share is shown to be above what it needs, and whether below."""
        hits, deviations = hits[:, None], self.radii / self.sigma
        misses = draws - hits
        log_likelihood = hits * log_ndtr(deviations) + misses * log_ndtr(-deviations)
        log_evidence = betaln(hits + 0.5, misses + 0.5) - np.log(np.pi) - log_likelihood
        decided, above = log_evidence >= -np.log(self.alpha), hits > draws * ndtr(deviations)
        return decided & above, decided & ~above
