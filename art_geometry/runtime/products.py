"""Quicker forms of the matrix products in dense layers and attention, on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LEAST_WEIGHTS = 2**15
LEAST_INPUT_VALUES = 20481  # torch sends a smaller convolution to a slow kernel of its own


def has_slow_matrix_products() -> bool:
    """torch sends float32 products to MKL, which leaves AVX-512 unused on AMD. Its convolutions go to oneDNN."""
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


def is_large_dense(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def dense_as_convolution(
    convolve: Callable[..., Tensor],
    proceed: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """A rule for `linear`: a 1 x 1 convolution down a column of pixels, one for each input vector."""
    if not is_large_dense(weight):
        return proceed(input, weight, bias)
    column = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    # A dilation changes nothing for this kernel, but without one a single thread falls back to MKL.
    output = convolve(column, weight[:, :, None, None], bias, dilation=(1, 2))
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def attention_as_products(proceed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A rule for `scaled_dot_product_attention`, whose fused backward pass gains nothing from bfloat16 on the CPU."""
    unusual = len(args) != 3 or kwargs.get("attn_mask") is not None
    if unusual or any(map(kwargs.get, ("dropout_p", "is_causal", "enable_gqa"))) or not args[0].requires_grad:
        return proceed(*args, **kwargs)
    query, key, value = args
    scale = query.shape[-1] ** -0.5 if kwargs.get("scale") is None else kwargs["scale"]
    return ((query * scale) @ key.mT).softmax(-1) @ value
