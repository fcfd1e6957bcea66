"""Train-mode BatchNorm whose batch statistics are constant in the input and differentiable in the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from art_geometry.runtime.interception import Rules


class RowwiseBatchNorm:
    """BatchNorm for one forward pass. Inside `held()`, no gradient passes through the statistics, so rows do not mix.

    Outside it the gradients are BatchNorm's own, so the same pass also serves the training loss.
    """

    def __init__(self, *, update_running: bool) -> None:
        self.update_running = update_running
        self.used_batch_statistics = False
        self.holding = False
        self._counter: Tensor | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        self.holding = True
        try:
            yield
        finally:
            self.holding = False

    def rules(self) -> Rules:
        return {F.batch_norm: self._normalize} | ({} if self.update_running else {Tensor.add_: self._note_counter})

    def _note_counter(self, proceed: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A BatchNorm module adds 1 to `num_batches_tracked` just before it calls `batch_norm`, which takes it off."""
        self._counter = tensor if tensor.ndim == 0 and tensor.dtype == torch.long and args == (1,) else None
        return proceed(tensor, *args, **kwargs)

    def _normalize(
        self,
        _: Callable[..., Tensor],
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        per_channel = (-1,) + (1,) * (input.ndim - 2)
        precise = input.to(torch.promote_types(input.dtype, torch.float32))
        if training:
            self.used_batch_statistics = True
            axes = [0, *range(2, input.ndim)]
            mean = precise.mean(axes)
            variance = (precise - mean.view(per_channel)).square().mean(axes)
            if self._counter is not None and running_mean is not None:
                self._counter.sub_(1)
                self._counter = None
            if self.update_running and running_mean is not None and running_var is not None:
                count = input.numel() // input.shape[1]
                running_mean.lerp_(mean.detach(), momentum)
                running_var.lerp_(variance.detach() * count / max(count - 1, 1), momentum)
            mean, variance = _Holdable.apply(mean, self), _Holdable.apply(variance, self)
        else:
            assert running_mean is not None and running_var is not None
            # Copies, because a later train-mode pass updates the buffers in place.
            mean, variance = running_mean.clone(), running_var.clone()
        scale = (variance + eps).rsqrt() if weight is None else weight * (variance + eps).rsqrt()
        shift = -mean * scale if bias is None else bias - mean * scale
        return (precise * scale.view(per_channel)).add_(shift.view(per_channel)).to(input.dtype)


class _Holdable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, statistic: Tensor, owner: RowwiseBatchNorm) -> Tensor:
        ctx.owner = owner
        return statistic.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        return (None if ctx.owner.holding else grad), None
