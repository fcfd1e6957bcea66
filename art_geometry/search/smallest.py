"""From any example on a table's row to one that changes few columns, and those little."""

from dataclasses import replace

import torch
from torch import Tensor

from art_geometry.geometry.constrained import constrained
from art_geometry.geometry.knapsack import best_response
from art_geometry.geometry.simplex import margin, one_hot, without_class
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Points

_MOST_FIELDS_TRIED = 8
_HALVINGS = 12


class SmallestChange:
    """A field is one column, or all those of a category."""

    def __init__(self, model: SearchModel, points: Points, x_adv: Tensor) -> None:
        self._model, self._x, self._labels, self._x_adv = model.precise, points.x, points.labels, x_adv
        self._threat = constrained(points.threat, points.x)
        first_column = torch.arange(points.x.shape[1], device=points.x.device)
        for group in self._threat.rules.groups:
            first_column[group] = group[0]
        fields, self._field_of = first_column.unique(return_inverse=True)
        self._fields = len(fields)

    def run(self) -> Tensor:
        x, threat, gradient = self._x, self._threat, self._gradient()
        alone = best_response(replace(threat, norm=torch.inf), x, gradient) - x
        ranks = self._by_field(alone * gradient).argsort(dim=1, descending=True).argsort(dim=1)[:, self._field_of]
        tried = range(min(self._fields, _MOST_FIELDS_TRIED))

        best = self._x_adv
        for rank in tried:
            best = self._better(best, best_response(threat, x, gradient * (ranks <= rank)))
        for rank in reversed(range(self._fields)):
            best = self._better(best, torch.where(ranks == rank, x, best))
        best = self._shortened(best)

        # The field that can gain most may have coarse steps, where a weaker one needs less of its allowance.
        for rank in tried[1:]:
            single = best_response(threat, x, gradient * (ranks == rank))
            if self._flips(single).any():
                best = self._better(best, self._shortened(single))
        return best

    def _gradient(self) -> Tensor:
        """Towards the example's class, as the mean of the two ends of the change."""
        with torch.no_grad():
            targets = without_class(self._model(self._x_adv), self._labels).argmax(1)
        classes, dtype = self._model.nb_classes, self._x.dtype
        slope = one_hot(targets, classes, dtype) - one_hot(self._labels, classes, dtype)
        at_x, at_example = (self._model.gradient(end, lambda _: slope)[1] for end in (self._x, self._x_adv))
        return (at_x + at_example).nan_to_num(nan=0, posinf=0, neginf=0)

    def _by_field(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(values), self._fields).index_add(1, self._field_of, values)

    def _better(self, best: Tensor, other: Tensor) -> Tensor:
        """Of two points, the one that flips with fewer fields, and then with less of the allowance."""
        cost_of_best, cost_of_other = (
            self._by_field((end != self._x).to(end.dtype)).count_nonzero(1) + self._threat.size(self._x, end) / 2
            for end in (best, other)
        )
        return torch.where((self._flips(other) & (cost_of_other < cost_of_best))[:, None], other, best)

    def _shortened(self, x_adv: Tensor) -> Tensor:
        # Whole steps overshoot, which leaves the other columns room to shrink once more.
        for columns in (~self._threat.rules.grouped, self._threat.rules.step == 0):
            start, spare, cut = x_adv, (x_adv - self._x) * columns, torch.zeros_like(x_adv[:, :1])
            for halving in range(1, _HALVINGS + 1):
                tried = cut + 0.5**halving
                shorter = self._threat.project(self._x, start - tried * spare)
                flips = self._flips(shorter)[:, None]
                cut, x_adv = torch.where(flips, tried, cut), torch.where(flips, shorter, x_adv)
        return x_adv

    @torch.no_grad()
    def _flips(self, x_adv: Tensor) -> Tensor:
        """By more than rounding could undo."""
        logits = self._model(x_adv)
        return margin(logits, self._labels) < -self._model.uncertainty(logits)
