"""How near each point has come to each rival class. A point and one rival are a pair."""

import torch
from torch import Tensor

from art_geometry.geometry.simplex import logit_of
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points


class Pairs:
    """A pair's margin is the label's logit less the rival's, as a share of its clean value, so no scale matters.

    With `stop_at_flip` off, a search goes on past the boundary, for examples that outlast a postprocessor.

    Attributes:
        clean_gaps: The clean differences of logits, (n, c), infinite for the label itself.
        margins: Each pair's least margin so far. It is negative once a flip has cleared the model's rounding.
        failed: Whether a search has met a non-finite value on each point.
        sloped: Whether any of its gradients was other than zero.
    """

    def __init__(self, model: SearchModel, points: Points, *, stop_at_flip: bool = True) -> None:
        self.points, self._floor = points, 0.0 if stop_at_flip else -torch.inf
        with torch.no_grad():
            logits = model.precise(points.x)
        self._own = torch.zeros_like(logits).scatter_(1, points.labels[:, None], torch.inf)
        self.clean_gaps = logit_of(logits, points.labels)[:, None] - logits + self._own
        self._scales = self.clean_gaps.abs().clamp(torch.finfo(logits.dtype).tiny, torch.finfo(logits.dtype).max)
        self.margins = torch.where(self.clean_gaps < 0, -1.0, 1.0) + self._own
        self.failed, self.sloped = logits.isnan().any(1), torch.zeros_like(points.labels, dtype=torch.bool)
        # The spare last row takes whatever beats nothing, which spares the device a look at the values.
        self._x_adv = torch.cat([points.x, points.x[:1]])

    @property
    def x_adv(self) -> Tensor:
        """Each point's example of least margin."""
        return self._x_adv[:-1]

    def standing(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.margins[rows].amin(1) > self._floor

    def margins_at(self, model: SearchModel, rows: Tensor, logits: Tensor) -> Tensor:
        """`logits` is (..., len(rows), c)."""
        labels = self.points.labels[rows].expand(logits.shape[:-1])[..., None]
        gaps = logits.gather(-1, labels) - logits + model.uncertainty(logits)[..., None]
        return gaps / self._scales[rows] + self._own[rows]

    def record(self, model: SearchModel, rows: Tensor, visited: Tensor, logits: Tensor) -> None:
        """`visited` and `logits` have a leading axis of steps. `rows` may repeat."""
        margins = self.margins_at(model, rows, logits)
        self.note(self.failed, rows, margins.isnan().any(2).any(0))
        margins = margins.nan_to_num(nan=torch.inf, posinf=torch.inf)
        least, step = margins.amin(2).min(0)
        improved = least < self.margins[rows].amin(1)
        self.margins.scatter_reduce_(0, rows[:, None].expand(margins.shape[1:]), margins.amin(0), "amin")
        # Of a point's equally good examples, the last one wins.
        jobs = torch.arange(len(rows), device=rows.device)
        best = torch.where(improved & (least <= self.margins[rows].amin(1)), jobs, -1)
        winners = torch.full_like(self.points.labels, -1).scatter_reduce_(0, rows, best, "amax")
        self._x_adv[torch.where(winners[rows] == jobs, rows, -1)] = visited[step, jobs]

    @staticmethod
    def note(flags: Tensor, rows: Tensor, raised: Tensor) -> None:
        flags |= torch.zeros_like(flags, dtype=torch.long).index_add_(0, rows, raised.long()) > 0

    def found(self) -> Found:
        margin = self.margins.amin(1)
        return Found(self.x_adv, margin, self.failed, ~self.sloped & (margin > 0), self.margins)
