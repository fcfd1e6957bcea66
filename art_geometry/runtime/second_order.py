"""What a model needs for each row to have a Jacobian of its own, which can be differentiated again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from art_geometry.runtime.batchnorm import RowwiseBatchNorm
from art_geometry.runtime.interception import Interception, Rules


class SecondOrder(Interception):
    """One forward pass. `activation_bytes` adds up the size of its results."""

    def __init__(self, *, update_running: bool = False) -> None:
        self.batchnorm = RowwiseBatchNorm(update_running=update_running)
        self.activation_bytes = 0
        super().__init__(self.batchnorm.rules(), _TWICE_DIFFERENTIABLE, RECURRENT, keep_activations=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        self.activation_bytes += result_bytes(result)
        return result


def result_bytes(result: Any) -> int:
    first = result[0] if type(result) is tuple and result else result
    return first.numel() * first.element_size() if isinstance(first, Tensor) else 0


def _hardsigmoid(_: Callable[..., Tensor], input: Tensor, inplace: bool = False) -> Tensor:
    """torch's own has no second derivative."""
    output = F.hardtanh(input / 6 + 0.5, min_val=0.0, max_val=1.0)
    return input.copy_(output) if inplace else output


def _unfused_attention(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The fused kernels have no second derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return proceed(*args, **kwargs)


def _without_cudnn(proceed: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """cuDNN's recurrent layers have no derivative in eval mode, and never a second one."""
    if not (input.is_cuda and torch.is_grad_enabled() and torch.backends.cudnn.enabled):
        return proceed(input, *args, **kwargs)
    torch.backends.cudnn.enabled = False
    try:
        return proceed(input, *args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = True


RECURRENT: Rules = dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _without_cudnn)
_TWICE_DIFFERENTIABLE: Rules = {
    F.hardsigmoid: _hardsigmoid,
    F.scaled_dot_product_attention: _unfused_attention,
    F.multi_head_attention_forward: _unfused_attention,
}
