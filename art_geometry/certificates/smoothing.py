"""Draws a classifier's votes under Gaussian noise, until the sequential test has decided each point."""

from typing import Any, NamedTuple

import numpy as np
import torch
from art.estimators.certification import randomized_smoothing as art_smoothing
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network, varies
from art_geometry.certificates.dense import plain_predict_obstacle, scores
from art_geometry.certificates.sequential import SequentialTest
from art_geometry.runtime.chunks import chunk_size, in_chunks
from art_geometry.runtime.randomness import seeded

_FIRST_DRAWS, _GROWTH = 64, 0.2
_STRANGE_COMPANY = 10  # in noise deviations
# A user's subclass may vote in another way.
_ART_SMOOTHED = (
    art_smoothing.PyTorchRandomizedSmoothing,
    art_smoothing.PyTorchMACER,
    art_smoothing.PyTorchSmoothAdv,
    art_smoothing.PyTorchSmoothMix,
)


class Votes(NamedTuple):
    """`proved` and `refuted` have a column for each radius."""

    proved: np.ndarray
    refuted: np.ndarray
    draws: np.ndarray


def is_smoothed(classifier: Any) -> bool:
    return type(classifier) in _ART_SMOOTHED


def base_classifier(smoothed: PyTorchClassifier) -> PyTorchClassifier:
    """The classifier whose votes ART's smoothed one counts. It shares the model."""
    base = object.__new__(PyTorchClassifier)
    vars(base).update(vars(smoothed))
    return base


class Smoothing:
    """The noise is in raw input units and is not clipped, as in ART. No speed-up runs: each vote is `predict`'s own."""

    def __init__(self, network: Network, decisions: Decisions, test: SequentialTest) -> None:
        self._network, self._test, self._randomized = network, test, decisions.randomized
        self._is_plain = plain_predict_obstacle(network.classifier) is None
        self._require_own_votes()

    @torch.no_grad()
    def run(self, x: np.ndarray, labels: np.ndarray, seed: list[int]) -> Votes:
        """The classes to certify are `labels`, so they are fixed before any draw."""
        network, test = self._network, self._test
        noise_seed, model_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        # A generator of its own, which a model that reseeds torch's cannot make repeat.
        noise = torch.Generator(network.device if network.device.type == "cuda" else "cpu").manual_seed(noise_seed)
        proved, refuted = np.zeros((2, len(x), len(test.radii)), bool)
        hits, draws = np.zeros((2, len(x)), np.int64)
        points, rows, drawn = network.tensor(x), np.arange(len(x)), 0
        with seeded(model_seed):
            while len(rows) and drawn < test.max_draws:
                more = min(max(_FIRST_DRAWS, int(_GROWTH * drawn)), test.max_draws - drawn)
                hits[rows] += self._hits(points[network.labels(rows)], labels[rows], more, noise)
                draws[rows] = drawn = drawn + more
                above, below = test.decide(hits[rows], drawn)
                proved[rows] |= above
                refuted[rows] |= below
                rows = rows[~(proved | refuted)[rows].all(1)]
        return Votes(proved, refuted & ~proved, draws)

    def _hits(self, x: Tensor, labels: np.ndarray, draws: int, noise: torch.Generator) -> np.ndarray:
        """How many of `draws` noisy copies of each row get its label."""

        def count(part: slice) -> np.ndarray:
            noisy = x[torch.arange(part.start, part.stop, device=x.device) % len(x)]
            noisy.add_(torch.empty_like(noisy).normal_(generator=noise), alpha=self._test.sigma)
            owners = np.arange(part.start, part.stop) % len(x)
            return np.bincount(owners[self._classes(noisy) == labels[owners]], minlength=len(x))

        trial = self._network.trial
        size = min(trial.chunk_size, chunk_size(x.device, trial.row_bytes, x[0].nbytes))
        # A random model may draw once for a whole pass, so two votes on a point are independent only in two passes.
        return np.sum(list(in_chunks(count, draws * len(x), min(size, len(x)) if self._randomized else size)), axis=0)

    def _classes(self, x: Tensor) -> np.ndarray:
        if self._is_plain and len(x) > 1:
            return self._network.outputs.decide(scores(self._network, x).cpu().numpy())
        return self._network.predict(x.cpu().numpy())

    @torch.no_grad()
    def _require_own_votes(self) -> None:
        """An attack can put up with a little mixing of rows. The test cannot, since it needs independent votes."""
        network, firsts = self._network, []
        for distance in (0, _STRANGE_COMPANY * self._test.sigma):
            company = network.sample[1:] + distance
            if network.preprocessing.has_defences and network.box is not None:
                company = company.clamp(*network.box)
            with seeded(0):
                firsts.append(network.logits(torch.cat([network.sample[:1], company]))[:1].cpu().numpy())
        if varies(np.stack(firsts)):
            raise ValueError(
                "A row's output depends on the other rows of its batch, as under dynamic quantization, or on a random "
                "generator that cannot be seeded. Smoothing needs independent votes, so certify the plain model."
            )
