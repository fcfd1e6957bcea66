"""The user's transform of each training batch."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from art_geometry.trainers.objective import Batch


class Augmentation:
    """Calls `transform` with the inputs, and with the labels too if it takes them."""

    def __init__(self, transform: Callable[..., Any], nb_classes: int) -> None:
        self._transform, self._classes, self._takes_labels = transform, nb_classes, _takes_labels(transform)

    def __call__(self, batch: Batch) -> Batch:
        if self._takes_labels:
            result = self._transform(batch.x, batch.labels)
        else:
            result = self._transform(batch.x), batch.labels
        if not (isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(p, Tensor) for p in result)):
            raise TypeError("augment must map x to a tensor, or (x, labels) to a pair of tensors.")
        x, labels = (part.as_subclass(Tensor).detach().to(batch.x.device) for part in result)
        if x.shape != batch.x.shape or labels.shape not in ((len(x),), (len(x), self._classes)):
            raise ValueError(
                f"augment turned inputs of shape {tuple(batch.x.shape)} into {tuple(x.shape)}, with labels of shape "
                f"{tuple(labels.shape)}. It must keep the inputs' shape, and give each row an index or probabilities."
            )
        return replace(batch, x=x.to(batch.x.dtype), labels=labels.long() if labels.ndim == 1 else labels.to(batch.x))


def _takes_labels(transform: Callable[..., Any]) -> bool:
    """torchvision's v2 transforms take any number of arguments, and MixUp and CutMix need the labels among them."""
    if any(base.__module__.startswith("torchvision.transforms.v2") for base in type(transform).__mro__):
        return True
    try:
        signature = inspect.signature(transform.forward if isinstance(transform, nn.Module) else transform)
        signature.bind("x")
    except ValueError:  # torch's built-in functions have no signature
        return False
    except TypeError:
        return True
    return False
