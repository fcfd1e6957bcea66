"""A step without gradients: probe each feature, or each tile of a large image, and follow the slopes that show."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.images import ImageAxes
from art_geometry.runtime.chunks import in_chunks, items_in_memory
from art_geometry.search.margin import USUAL_RIVALS
from art_geometry.search.model import SearchModel
from art_geometry.search.pairs import Pairs

MOST_PROBES = 800
_STRIDES = (2.0, 1.0, 0.5, 0.25, 0.12)  # in radii
_PROBE_WIDTH = 4  # in units of what each feature gets when a perturbation is spread evenly


class Probes(NamedTuple):
    """One query shows the slope of every class, so one round of probes serves all of a point's rivals."""

    steps: int  # the number of probes

    @classmethod
    def for_shape(cls, shape: torch.Size) -> Probes:
        return cls(int(_tiles(shape).max()) + 1)

    @torch.no_grad()
    def __call__(self, model: SearchModel, pairs: Pairs, rows: Tensor, _: Tensor, best: Tensor | None = None) -> None:
        """The arguments are those of a `Descent`."""
        model, best = model.as_asked.with_common_draws(), pairs.x_adv if best is None else best
        size = min(model.chunk_size, items_in_memory(rows.device, self.steps * pairs.margins[0].nbytes))
        list(in_chunks(lambda part: self._step(model, pairs, rows[part], best), len(rows), size))

    def _step(self, model: SearchModel, pairs: Pairs, rows: Tensor, best: Tensor) -> None:
        x, threat, start = pairs.points.x[rows], pairs.points.threat[rows], best[rows]
        tiles = _tiles(x.shape[1:]).to(x.device)
        # A wide probe sees across the steps of a staircase. It heads back towards the input, or else into the box.
        # Its width is drawn, so that a second turn from the same point learns something new.
        share = _PROBE_WIDTH / tiles.numel() ** (1 / threat.norm) * 2 ** x.new_empty(len(x)).uniform_(-1, 0.5)
        width = threat.radius * vectors.per_row(share.clamp_max(1), x)
        blocked = threat.clip(start + width) - start < start - threat.clip(start - width)
        signs = torch.where((start > x) | ((start == x) & blocked), -1.0, 1.0).to(x.dtype)
        if self.steps < tiles.numel():  # a tile's features move as one
            signs = torch.ones_like(x)
        moved, margins = threat.clip(start + signs * width), pairs.margins_at(model, rows, model(start))
        gains = x.new_empty(self.steps, len(x), model.nb_classes)
        # A random model makes the same draws only for the same place in a batch.
        together = 1 if model.is_random else max(1, model.chunk_size // len(x))
        for group in torch.arange(self.steps, device=x.device).split(together):
            probes = torch.where(vectors.per_row(group, x)[:, None] == tiles, moved, start)
            logits = model(probes.flatten(0, 1)).unflatten(0, (len(group), -1))
            gains[group] = margins - pairs.margins_at(model, rows, logits)
        gains = gains.nan_to_num_(nan=0, posinf=0, neginf=0)
        distances = (margins / torch.linalg.vector_norm(gains, dim=0)).nan_to_num(torch.inf)  # to each rival, if linear
        for targets in distances.topk(min(USUAL_RIVALS, model.nb_classes - 1), largest=False).indices.T:
            direction = signs * gains[:, torch.arange(len(x), device=x.device), targets].T[:, tiles]
            steps = [threat.step(x, start, direction, stride) for stride in _STRIDES]
            # In L-infinity a step ignores how steep each feature is, so the flattest ones also get to stay.
            steps.append(steps[0] * vectors.rescaled(direction).abs())
            candidates = torch.stack([threat.project(x, start + step) for step in steps])
            pairs.record(model, rows, candidates, torch.stack([model(candidate) for candidate in candidates]))


def _tiles(shape: torch.Size) -> Tensor:
    """For each feature, the number of the probe that moves it."""
    axes = ImageAxes(shape)
    for side in range(1, max(axes.sides) + 1):
        if axes.channels * math.prod(math.ceil(length / side) for length in axes.sides) <= MOST_PROBES:
            break
    down, across = (torch.arange(length, device="cpu") // side for length in axes.sides)
    tiles = down[:, None] * (across[-1] + 1) + across
    numbers = torch.arange(axes.channels, device="cpu")[:, None, None] * (tiles.max() + 1) + tiles
    return axes.from_image(numbers[None])[0] % MOST_PROBES
