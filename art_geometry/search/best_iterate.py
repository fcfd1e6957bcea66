"""Keeps each row's best point of a search."""

import torch
from torch import Tensor

from art_geometry.geometry.simplex import error_log_odds, margin

_MOST_WAITING = 12


class BestIterate:
    """A successful point beats any other, and then the higher loss wins; with `sign` -1, the lower.

    Points wait to be compared in bulk: on a small model, comparing each would cost as much as finding it.
    """

    def __init__(self, labels: Tensor, sign: int) -> None:
        self._labels, self._sign = labels, sign
        self._points: list[Tensor] = []
        self._logits: list[Tensor] = []

    def offer(self, x_adv: Tensor, logits: Tensor) -> None:
        self._points.append(x_adv)
        self._logits.append(logits)
        if len(self._points) > _MOST_WAITING:
            self.best()

    def best(self) -> tuple[Tensor, Tensor]:
        """The points and their logits."""
        count, n = len(self._points), len(self._labels)
        logits, labels = torch.cat(self._logits), self._labels.repeat(count)
        loss = (self._sign * error_log_odds(logits, labels)).nan_to_num(-torch.inf).view(count, n)
        success = (self._sign * margin(logits, labels) < 0).view(count, n)
        winner = loss.masked_fill(success.any(0) & ~success, -torch.inf).argmax(0)
        index = winner * n + torch.arange(n, device=labels.device)
        self._points, self._logits = [torch.cat(self._points)[index]], [logits[index]]
        return self._points[0], self._logits[0]
