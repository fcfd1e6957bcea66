"""The speed-ups by name, and the one switch for them all."""

import os
from enum import Enum

SWITCH = "ART_GEOMETRY_SPEEDUPS"


class Speedup(Enum):
    CHANNELS_LAST = "channels-last"
    FOLDING = "batchnorm-folding"
    THIN_GRADIENT = "first-layer-gradient"
    DOUBLE_BACKWARD = "double-backward"
    DENSE = "dense-as-convolution"
    ATTENTION = "attention-as-products"
    BFLOAT16 = "bfloat16"
    CHUNKS = "chunks"


def allowed_speedups() -> set[Speedup]:
    """The environment variable is "on", "off", or the allowed names with commas between them."""
    setting = os.environ.get(SWITCH) or "on"
    try:
        return set(Speedup) if setting == "on" else set() if setting == "off" else set(map(Speedup, setting.split(",")))
    except ValueError:
        names = ",".join(speedup.value for speedup in Speedup)
        raise ValueError(f"{SWITCH} must be on, off, or some of {names}; got {setting!r}.") from None
