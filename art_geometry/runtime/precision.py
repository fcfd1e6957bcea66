"""What a device does with low precision."""

from __future__ import annotations

import torch

_TF32_ROUNDING = 2**-8  # by default, a GPU's float32 convolutions keep only 10 bits of each factor


def has_bfloat16(device: torch.device) -> bool:
    """On a CPU that lacks its kernels, bfloat16 is several times slower than float32."""
    if device.type != "cpu":
        return True
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def rounding(device: torch.device, dtype: torch.dtype) -> float:
    """How far two runs of one input can differ, as a share of the largest logit."""
    return _TF32_ROUNDING if device.type == "cuda" and dtype == torch.float32 else 64 * torch.finfo(dtype).eps
