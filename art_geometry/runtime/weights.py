"""Hands each convolution and dense layer its weight in a quicker form: folded, channels last or in bfloat16."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from art_geometry.runtime.interception import Rules
from art_geometry.runtime.modes import without_autocast
from art_geometry.runtime.trial import Call, Trial

_DESCRIPTIONS = {Tensor.dim, Tensor.size, Tensor.__len__, Tensor.untyped_storage} | {
    getattr(Tensor, name).__get__ for name in ("ndim", "shape", "dtype", "device", "layout", "requires_grad")
}


class _Prepared(NamedTuple):
    """`folded` is the running mean of the BatchNorm that is now a part of the weight and the bias."""

    weight: Tensor
    bias: Tensor | None = None
    folded: Tensor | None = None


class _Folded(Tensor):
    """What a folded convolution returns. Its own output is never computed, so only its BatchNorm may use this."""

    normalized: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DESCRIPTIONS:
            raise RuntimeError("A folded convolution's output is used outside its BatchNorm.")
        return func(args[0].normalized, *args[1:], **(kwargs or {}))


class WeightForms:
    """With `constant` weights, the forms are made once, for the weights that the trial saw only layers use."""

    def __init__(self, trial: Trial, *, constant: bool, fold: bool, channels_last: bool, bfloat16: bool) -> None:
        self._channels_last, self._bfloat16 = channels_last, bfloat16
        # The first layer would round small perturbations away, and the last one small margins.
        precise = [*trial.layers[:1], *trial.layers[-1:], *filter(_is_slow_in_bfloat16, trial.layers)]
        self._full_precision_shapes = {_weight(call).shape for call in precise}
        self._prepared: dict[Tensor, _Prepared] = {}
        self._awaited: tuple[_Folded, Tensor] | None = None  # a folded layer's output, and its BatchNorm's mean
        with torch.no_grad():
            for weight, uses in Counter(map(_weight, trial.layers)).items() if constant else ():
                if trial.uses[weight] == uses:
                    self._prepared[weight] = _Prepared(weight)
            for convolution, batchnorm in foldable(trial) if fold else ():
                self._prepared[_weight(convolution)] = _folded(convolution, batchnorm)
            for weight, prepared in self._prepared.items():
                self._prepared[weight] = prepared._replace(weight=self._converted(prepared.weight))
        self._folded_means = {prepared.folded for prepared in self._prepared.values() if prepared.folded is not None}

    def rules(self) -> Rules:
        dense: Rules = {F.linear: self._layer} if self._bfloat16 else {}
        return {torch.conv2d: self._layer, F.batch_norm: self._batch_norm, **dense}

    def finish_pass(self) -> None:
        if self._awaited is not None:
            self._awaited = None
            raise RuntimeError("A folded convolution was not followed by its BatchNorm.")

    def _layer(
        self,
        proceed: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        self.finish_pass()
        prepared = self._prepared.get(weight) or _Prepared(self._converted(weight))
        weight, bias = prepared.weight, bias if prepared.folded is None else prepared.bias
        if self._bfloat16:
            with without_autocast(input.device.type):
                bias = None if bias is None else bias.to(weight.dtype)
                output = proceed(input.to(weight.dtype), weight, bias, *args, **kwargs)
        else:
            output = proceed(input, weight, bias, *args, **kwargs)
        if prepared.folded is None:
            return output
        stand_in = torch.empty(0).as_subclass(_Folded)
        stand_in.normalized, self._awaited = output, (stand_in, prepared.folded)
        return stand_in

    def _batch_norm(self, proceed: Callable[..., Tensor], input: Tensor, mean: Any, *args: Any, **kwargs: Any) -> Any:
        if mean not in self._folded_means:
            return proceed(input, mean, *args, **kwargs)
        # A model can take another branch on other inputs than those of the trial.
        awaited, self._awaited = self._awaited, None
        if awaited is None or awaited[0] is not input or awaited[1] is not mean:
            raise RuntimeError("A folded BatchNorm did not follow its convolution.")
        return awaited[0].normalized

    def _converted(self, weight: Tensor) -> Tensor:
        halved = self._bfloat16 and weight.shape not in self._full_precision_shapes
        memory_format = torch.channels_last if self._channels_last and weight.ndim == 4 else torch.preserve_format
        return weight.to(torch.bfloat16 if halved else weight.dtype, memory_format=memory_format)


def foldable(trial: Trial) -> list[tuple[Call, Call]]:
    """Each convolution and eval-mode BatchNorm whose values, and all that passes between them, nothing else uses."""
    convolutions = {call.result: call for call in trial.layers if call.function is torch.conv2d}
    pairs = []
    for call in trial.calls:
        if call.function is F.batch_norm and not call.kwargs["training"] and call.args[0] in convolutions:
            convolution = convolutions[call.args[0]]
            _, *weights = convolution.tensors()
            if all(trial.uses[tensor] == 1 for tensor in (*weights, *call.tensors())):
                pairs.append((convolution, call))
    return pairs


def _folded(convolution: Call, batchnorm: Call) -> _Prepared:
    _, mean, variance = batchnorm.args
    eps, scale, shift = (batchnorm.kwargs[name] for name in ("eps", "weight", "bias"))
    bias = convolution.argument(2, "bias")
    weight, bias = fuse_conv_bn_weights(_weight(convolution), bias, mean, variance, eps, scale, shift)
    return _Prepared(weight.detach(), bias.detach(), mean)


def _is_slow_in_bfloat16(layer: Call) -> bool:
    """oneDNN has no quick bfloat16 kernel for a strided depthwise convolution's gradient, as in MobileNets."""
    weight, stride, groups = _weight(layer), layer.argument(3, "stride"), layer.argument(6, "groups")
    return weight.is_cpu and (groups or 1) > 1 and weight.shape[1] == 1 and np.max(stride or 1) > 1


def _weight(layer: Call) -> Tensor:
    return layer.argument(1, "weight")
