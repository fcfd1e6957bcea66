"""ATRM's training examples as a function on tensors, for a training loop of the user's own."""

import math
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from art_geometry.geometry.jacobians import Model
from art_geometry.geometry.penalties import movable_features, semi_axes
from art_geometry.geometry.threat import ThreatModel
from art_geometry.runtime.modes import module_mode, without_replicas
from art_geometry.runtime.speedups import QuickForward, Workload
from art_geometry.runtime.trial import TRIAL_ROWS, Trial
from art_geometry.search.atrm import ATRMOptions, ATRMSearch
from art_geometry.search.model import Passes, SearchModel
from art_geometry.search.stages import Points

_NO_SPEEDUPS = Workload(per_pass=1, total=0, constant_weights=False)  # one batch would not pay for their checks


def atrm_examples(
    f: Model,
    x: Tensor,
    labels: Tensor,
    eps: float | Tensor,
    *,
    clip_values: tuple[float | Tensor, float | Tensor] | None,
    norm: float = math.inf,
    max_iter: int = 2,
    metric: str = ATRMOptions.metric,
    mask: Tensor | None = None,
) -> Tensor:
    """The examples that `ATRMTrainer` trains on, for a fixed number of steps. They carry no graph.

    Args:
        f: Maps a batch to logits. A module runs in eval mode, and is left as it was found.
        x: The batch.
        labels: Class indices.
        eps: The radius: a number, or a tensor that broadcasts against `x`.
        clip_values: The inputs' bounds (low, high), or None if they have none.
        norm: Any p of at least 1, or infinity.
        max_iter: The number of steps. Nothing here checks that it suffices, and at a large eps one does not.
        metric: As in `ATRMAttack`.
        mask: Zero on the features that an attacker cannot change.

    Examples:
        >>> x, labels = torch.rand(4, 8), torch.tensor([0, 2, 1, 0])
        >>> x_adv = atrm_examples(torch.nn.Linear(8, 3), x, labels, 0.1, clip_values=(0, 1))
        >>> bool((x_adv - x).abs().max() < 0.1001)
        True
    """
    if not norm >= 1:
        raise ValueError(f"norm must be at least 1, got {norm!r}.")
    if labels.shape != (len(x),) or labels.is_floating_point():
        raise ValueError(f"labels must be {len(x)} class indices, got {labels.dtype} of shape {tuple(labels.shape)}.")
    options = ATRMOptions(max_iter=max_iter, metric=metric, num_random_init=1)
    x, box, unit = x.detach(), None, x.new_ones(())
    if clip_values is not None:
        low, high = (torch.as_tensor(bound, dtype=x.dtype, device=x.device) for bound in clip_values)
        box, unit = (low, high), torch.where((high - low).isfinite(), high - low, unit)
    threat = ThreatModel(norm, semi_axes(eps, x, "eps") * movable_features(mask, x), box)

    def logits(inputs: Tensor) -> Tensor:
        return f(inputs).to(x.dtype)  # under the caller's autocast

    with module_mode(f, training=False) if isinstance(f, nn.Module) else nullcontext(), without_replicas(f):
        trial = Trial(logits, x[:TRIAL_ROWS])
        if not trial.differentiable:
            raise ValueError("f's output has no gradient in its input: it detaches the input, or runs under no_grad.")
        model = SearchModel(trial, QuickForward(trial, ()), _NO_SPEEDUPS, unit, Passes(), lambda: False)
        return ATRMSearch(model, options, Points(x, labels.long(), threat, np.arange(len(x)))).through_gates().x_adv
