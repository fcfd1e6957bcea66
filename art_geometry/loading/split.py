"""A data set as it was saved."""

from typing import Any, NamedTuple

import numpy as np


class Split(NamedTuple):
    """The inputs and labels of a training or a test set.

    Attributes:
        x: An array, a DataFrame, or the paths of photos that are not yet read.
        y: The labels, or None. Where there are `class_names`, they index those.
        is_pixels: Whether these are known to be 0-255 images with channels last.
        in_model_order: Whether a model with as many classes has them in this order, by convention.
        ids: A name for each point.
    """

    x: Any
    y: Any
    class_names: list[str] | None = None
    is_pixels: bool = False
    in_model_order: bool = True
    ids: np.ndarray | None = None

    def sample(self, points: int | None, seed: int) -> Split:
        """A random choice, since files are often sorted by class."""
        if points is None or points >= len(self.x):
            return self
        rows = np.sort(np.random.default_rng(seed).permutation(len(self.x))[:points])
        x, y, ids = (None if values is None else values.take(rows, axis=0) for values in (self.x, self.y, self.ids))
        return self._replace(x=x, y=y, ids=rows.astype(str) if ids is None else ids)

    def with_named_labels(self) -> Split:
        """Each distinct label becomes a class name, whose place in the model is still to be found."""
        names, codes = np.unique(self.y.ravel().astype(str), return_inverse=True)
        return self._replace(y=codes, class_names=names.tolist(), in_model_order=False)
