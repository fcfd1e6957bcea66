"""Verdicts, always from the classifier's own `predict`."""

import numpy as np
import torch

from art_geometry.adapter.network import Network, varies
from art_geometry.runtime.precision import rounding

DRAWS = 20
_MOST_WRONG_DRAWS = 2
_TRIAL_ROWS, _TRIALS = 8, 3
_SATURATED_GAP = 15


class Decisions:
    """Decides points. A random classifier is asked `DRAWS` times, so that no verdict is one lucky draw.

    Attributes:
        random_model: Whether the logits are random, so that gradients need averaging.
        randomized: Whether anything in `predict` is.
        postprocessed: Whether `predict` can decide otherwise than the logits.
        sample_logits: Those of a few inputs.
    """

    def __init__(self, network: Network, x: np.ndarray) -> None:
        self._network = network
        sample = network.tensor(x[np.linspace(0, len(x) - 1, min(max(len(x), 2), _TRIAL_ROWS)).astype(int)])
        classifier = network.predictor
        self.postprocessed = any(defence.apply_predict for defence in classifier.postprocessing_defences or [])
        with torch.no_grad():
            self.sample_logits = network.logits(sample).cpu().numpy()
        self.randomized = self.random_model = network.is_random
        if self.postprocessed and not self.randomized:
            self.randomized = varies(np.stack([classifier.predict(sample.cpu().numpy()) for _ in range(_TRIALS)]))
        if not (self.postprocessed or self.randomized):
            self._require_agreement(self.sample_logits, network.predict(sample.cpu().numpy()))

    def predictions(self, x: np.ndarray) -> np.ndarray:
        """Each row's class, the commonest one if it is random, or -1 where the output is not finite."""
        votes = self._votes(x)
        return votes[np.argmax([(votes == draw).sum(0) for draw in votes], 0), np.arange(len(x))]

    def verdicts(self, x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are misclassified (in over a tenth of the draws, if random), and which gave no prediction."""
        votes = self._votes(x)
        wrong = ((votes != labels) & (votes >= 0)).sum(0)
        return wrong > _MOST_WRONG_DRAWS * self.randomized, votes.min(0) < 0

    def _votes(self, x: np.ndarray) -> np.ndarray:
        return np.stack([self._network.predict(x) for _ in range(DRAWS if self.randomized else 1)])

    def _require_agreement(self, logits: np.ndarray, predicted: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            tolerance = max(1e-3, rounding(self._network.device, self._network.dtype)) * np.abs(logits).max(1)
            shortfall = logits.max(1) - logits[np.arange(len(logits)), predicted]
            # Saturated probabilities tie in predict, where the logits behind them do not.
            disagree = (predicted >= 0) & (shortfall > tolerance) & (logits.max(1) - shortfall < _SATURATED_GAP)
        if disagree.any():
            raise ValueError(
                "classifier.predict decides otherwise than its model, so attacks on the model would say nothing about "
                "it. Move that logic into the model or into a postprocessing defence."
            )
