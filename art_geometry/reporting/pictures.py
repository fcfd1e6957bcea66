"""An input, its example and their difference as images for a page."""

import base64
import io

import numpy as np
from PIL import Image

from art_geometry.geometry.images import ImageAxes

_LONGEST_SIDE = 256


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def panels(clean: np.ndarray, adversarial: np.ndarray) -> list[str]:
    """The difference is magnified to fill the range from black to white."""
    low, high = min(clean.min(), adversarial.min(), 0), max(clean.max(), adversarial.max())
    change = adversarial - clean
    scaled = [(values - low) / (high - low or 1) for values in (clean, adversarial)]
    return [_picture(values) for values in (*scaled, 0.5 + change / (2 * np.abs(change).max() or 1))]


def _picture(values: np.ndarray) -> str:
    axes = ImageAxes(values.shape)
    pixels = values if axes.channels_last else values.reshape(axes.channels, *axes.sides).transpose(1, 2, 0)
    pixels = pixels if axes.channels == 3 else pixels.mean(2)
    image, file = Image.fromarray(np.round(255 * pixels.clip(0, 1)).astype(np.uint8)), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "PNG")
    return data_url(file.getvalue())
