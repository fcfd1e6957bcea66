"""Inputs of any shape, seen as channels-first images."""

import math
from collections.abc import Sequence

from torch import Tensor

_MOST_CHANNELS = 4


class ImageAxes:
    """ART's `channels_first` is only a label, often left at its default, so the shape decides."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.channels_last = len(shape) == 3 and shape[2] <= _MOST_CHANNELS < shape[0]
        axes = (shape[2], shape[0], shape[1]) if self.channels_last else (1, 1, *shape)
        self.channels, self.sides = math.prod(axes[:-2]), (axes[-2], axes[-1])

    def to_image(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if self.channels_last else x.reshape(-1, self.channels, *self.sides)

    def from_image(self, image: Tensor) -> Tensor:
        if self.channels_last:
            return image.reshape(-1, self.channels, *self.sides).permute(0, 2, 3, 1).contiguous()
        return image.reshape(-1, *self.shape)
