"""A running average of the weights."""

from typing import Any

import torch
from torch import nn


class WeightAverage:
    """The mean of the weights after each step so far, with the step k back weighted by ``decay ** k``.

    The weights from before the first step have no share in it, so a short run is not held back by its start.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._means = [weight.detach().clone() for weight in self._weights]
        self._decay, self._total = decay, 0.0

    @torch.no_grad()
    def update(self) -> None:
        self._total = self._decay * self._total + 1
        for mean, weight in zip(self._means, self._weights, strict=True):
            mean.lerp_(weight, 1 / self._total)

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for mean, weight in zip(self._means, self._weights, strict=True):
            weight.copy_(mean)

    def state_dict(self) -> dict[str, Any]:
        return {"means": self._means, "total": self._total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means = [mean.to(weight.device) for mean, weight in zip(state["means"], self._weights, strict=True)]
        self._total = state["total"]
