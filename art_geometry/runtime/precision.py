"""What a device does with low precision."""

import torch

_TF32_ROUNDING = 2**-8  # by default, a GPU's float32 convolutions keep only 10 bits of each factor


def has_bfloat16(device: torch.device) -> bool:
    """Whether it is native. Emulated, as on a T4 or a CPU without the instructions, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def rounding(device: torch.device, dtype: torch.dtype) -> float:
    """How far two runs of one input can differ, as a share of the largest logit."""
    return _TF32_ROUNDING if device.type == "cuda" and dtype == torch.float32 else 64 * torch.finfo(dtype).eps
