"""The valid point that gains most along a gradient, which on a linear model is the worst case.

In L-infinity each feature is on its own. In other norms they share an allowance, ``sum(|change / radius|^p) <= 1``, and
the choice is a knapsack problem. Categories and columns of a few whole steps are enumerated, keeping only the
combinations that no cheaper one beats. The other features share what each combination leaves.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.runtime.chunks import in_chunks

_MOST_STEPS, _MOST_COLUMNS = 32, 64  # beyond either, whole steps are rounded, not enumerated
_MOST_COMBINATIONS = 512
_HELD_VALUES = 2**22
_BISECTIONS, _LOG_PRICE_RANGE = 50, 100.0
_LEAST_CURVATURE = 1e-6  # stands in for p - 1 in L1, where the steepest features fill up one by one


class _Problem(NamedTuple):
    """Flat float64 rows. `room` is signed, and lies on the side that gains."""

    gradient: Tensor
    radius: Tensor
    room: Tensor
    step: Tensor
    norm: float

    def cost(self, change: Tensor) -> Tensor:
        """Of changes shaped (rows, candidates, features)."""
        return torch.where(change == 0, 0, change.abs() / self.radius[:, None]).pow(self.norm).sum(2)

    def gain(self, change: Tensor) -> Tensor:
        return (change * self.gradient[:, None]).sum(2)


def best_response(threat: ConstrainedThreat, x: Tensor, gradient: Tensor) -> Tensor:
    """The allowed point with the largest inner product with `gradient`."""
    if threat.norm == torch.inf:
        down, up = threat.room(x)
        change = up * (gradient > 0) - down * (gradient < 0)
        for group in threat.rules.groups:
            reachable = (x + up)[:, group] > 0
            choice = gradient[:, group].masked_fill(~reachable, -torch.inf).argmax(1, keepdim=True)
            gains = gradient[:, group].gather(1, choice) > (gradient * x)[:, group].sum(1, keepdim=True)
            change[:, group] = gains * (torch.zeros_like(x[:, group]).scatter(1, choice, 1) - x[:, group])
    else:
        size = max(1, _HELD_VALUES // (x[0].numel() * (_MOST_COMBINATIONS if x.ndim == 2 else 1)))
        parts = in_chunks(lambda rows: _share_allowance(threat[rows], x[rows], gradient[rows]), len(x), size)
        change = torch.cat(list(parts))
    return threat.project(x, x + change)


def _share_allowance(threat: ConstrainedThreat, x: Tensor, gradient: Tensor) -> Tensor:
    rules, (down, up) = threat.rules, threat.room(x)
    room = (up * (gradient > 0) - down * (gradient < 0)) * ~rules.grouped
    flat = [part.expand_as(x).flatten(1).double() for part in (gradient, threat.radius, room, rules.step)]
    problem = _Problem(gradient=flat[0], radius=flat[1], room=flat[2], step=flat[3], norm=threat.norm)

    steps = (problem.room.abs() / problem.step).round().amax(0)
    coarse = (problem.step[0] > 0) & (steps > 0) & (steps <= _MOST_STEPS)
    coarse &= x.ndim == 2 and int(coarse.sum()) <= _MOST_COLUMNS
    combinations = torch.zeros_like(problem.room[:, None])
    for options in (*_switches(threat, x, up), *_whole_steps(problem, coarse, steps)):
        combinations = _combine(problem, combinations, options)

    rest = problem._replace(room=problem.room * ~coarse)
    changes = combinations + _fill(rest, (1 - problem.cost(combinations)).clamp_min(0))
    return _take(changes, problem.gain(changes).argmax(1, keepdim=True)).view(x.shape).to(x.dtype)


def _switches(threat: ConstrainedThreat, x: Tensor, up: Tensor) -> Iterator[Tensor]:
    """For each category, the change to each of its columns. It is zero for the present one."""
    for group in threat.rules.groups:
        options = x.new_zeros(len(x), len(group), x.shape[1])
        options[:, :, group] = (torch.eye(len(group)).to(x) - x[:, None, group]) * up[:, group, None]
        yield options.double()


def _whole_steps(problem: _Problem, coarse: Tensor, steps: Tensor) -> Iterator[Tensor]:
    for column in coarse.nonzero()[:, 0].tolist():
        room, step = problem.room[:, column, None], problem.step[:, column, None]
        lengths = step * torch.arange(int(steps[column]) + 1, device=step.device)
        options = room.new_zeros(*lengths.shape, len(coarse))
        options[:, :, column] = room.sign() * lengths.minimum(room.abs())
        yield options


def _combine(problem: _Problem, combinations: Tensor, options: Tensor) -> Tensor:
    """Each combination with each option, less those that are too costly or gain no more than a cheaper one."""
    cost = (problem.cost(combinations)[:, :, None] + problem.cost(options)[:, None]).flatten(1)
    gain = (problem.gain(combinations)[:, :, None] + problem.gain(options)[:, None]).flatten(1)
    cost, order = cost.sort(dim=1, stable=True)
    affordable = cost <= 1 + 4 * torch.finfo(torch.float32).eps
    best_so_far = gain.gather(1, order).masked_fill(~affordable, -torch.inf).cummax(1).values
    kept_so_far = 1 + (best_so_far.diff(dim=1, prepend=best_so_far[:, :1]) > 0).cumsum(1)
    # Rows with fewer combinations repeat some, and rows with too many are thinned evenly.
    width = min(int(kept_so_far.max()), _MOST_COMBINATIONS)
    ranks = 1 + (torch.linspace(0, 1, width, device=cost.device) * (kept_so_far[:, -1:] - 1)).round().long()
    chosen = order.gather(1, torch.searchsorted(kept_so_far, ranks))
    return _take(combinations, chosen // options.shape[1]) + _take(options, chosen % options.shape[1])


def _fill(problem: _Problem, allowance: Tensor) -> Tensor:
    """The best use of each `allowance`, by bisection on a price: a feature moves until its gain falls to that."""
    log_worth = (problem.gradient.abs() * problem.radius).log()[:, None]
    radius, room, step = problem.radius[:, None], problem.room[:, None], problem.step[:, None]

    def change_at(log_price: Tensor) -> Tensor:
        share = ((log_worth - log_price[:, :, None]) / max(problem.norm - 1, _LEAST_CURVATURE)).clamp_max(0).exp()
        length = torch.where(step > 0, (share * radius / step).round() * step, share * radius)
        return room.sign() * length.minimum(room.abs())

    affordable = log_worth.amax(2).nan_to_num(neginf=0).expand_as(allowance) + _LOG_PRICE_RANGE
    for halving in range(_BISECTIONS):
        tried = affordable - _LOG_PRICE_RANGE / 2**halving
        affordable = torch.where(problem.cost(change_at(tried)) <= allowance, tried, affordable)
    return change_at(affordable)


def _take(candidates: Tensor, index: Tensor) -> Tensor:
    return candidates.take_along_dim(index[:, :, None], dim=1)
