"""Saved arrays in the layout and the range that a model takes, or a message that names what is ambiguous."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from art_geometry.adapter.arrays import as_numeric, blocks, may_be_pixels
from art_geometry.geometry.images import ImageAxes
from art_geometry.loading.split import Split

type Range = Sequence[float]
_CHANNELS = (1, 2, 3, 4)


def as_model_inputs(
    data: Split,
    *,
    input_shape: Sequence[int] | None = None,
    layout: str | None = None,
    data_range: Range | None = None,
    clip: Range | None = None,
) -> tuple[np.ndarray, Range | None]:
    """float32 inputs and their `clip_values`.

    Images become channels first and span `clip`, by default 0 to 1. Tables and sequences keep their values, unless
    `data_range` is given. Three axes are grey images, unless `input_shape` has two.
    """
    x = as_numeric(data.x, "The inputs")
    is_image = (
        data.is_pixels or len(input_shape or ()) == 3 or x.ndim == 4 or (x.ndim == 3 and len(input_shape or ()) != 2)
    )
    if is_image:
        x = _channels_first(x, "last" if data.is_pixels else layout)
    if input_shape is not None:
        x = _reshaped(x, tuple(input_shape))
    if data_range is None:
        if not is_image:
            if clip is None and may_be_pixels(x):
                raise ValueError(
                    f"The inputs run from {x.min():g} to {x.max():g}. Are they pixels? If so pass the values of black "
                    "and white, like --data-range 0 255. If the model takes them as they are, pass --clip LOW HIGH."
                )
            return x.astype(np.float32), clip
        data_range = (0, 255) if data.is_pixels else _saved_range(x, clip)
    (low, high), clip = data_range, clip or (0.0, 1.0)
    scaled = np.array(x, np.float32, order="C")
    if (low, high) != tuple(clip):
        scaled -= low
        scaled /= (high - low) / (clip[1] - clip[0])
        scaled += clip[0]
    return scaled, clip


def fitted(image: Image.Image, *, shape: tuple[int, ...], data_range: Range | None, clip: Range | None) -> np.ndarray:
    """One model input of `shape`, from a photo that is resized until it covers that shape and cropped at its centre."""
    axes = ImageAxes(shape)
    image = ImageOps.fit(image.convert("L") if axes.channels == 1 else image, axes.sides[::-1])
    photo = Split(np.atleast_3d(np.asarray(image))[None], None, is_pixels=True)
    return as_model_inputs(photo, input_shape=shape, data_range=data_range, clip=clip)[0][0]


def as_bytes(data: Split, *, layout: str | None, data_range: Range | None) -> np.ndarray:
    """Saved images as 8-bit photos, with channels last."""
    x, _ = as_model_inputs(data, layout=layout, data_range=data_range)
    if x.ndim != 4 or x.shape[1] not in (1, 3):
        raise ValueError(f"The model takes grey or RGB images, and each input has shape {x.shape[1:]}.")
    return np.round(255 * x.clip(0, 1)).astype(np.uint8).transpose(0, 2, 3, 1)


def _channels_first(x: np.ndarray, layout: str | None) -> np.ndarray:
    if x.ndim != 4:
        return x[:, None] if x.ndim == 3 else x
    if layout is None:
        first, last = x.shape[1] in _CHANNELS, x.shape[3] in _CHANNELS
        if first == last:
            raise ValueError(f"Are the channels of images shaped {x.shape[1:]} first or last? Pass --layout.")
        layout = "first" if first else "last"
    return x if layout == "first" else x.transpose(0, 3, 1, 2)


def _reshaped(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if x.shape[1:] == shape:
        return x
    if x.ndim == 4 and shape == (*x.shape[2:], x.shape[1]):
        return x.transpose(0, 2, 3, 1)
    if x.ndim == 4 and x.shape[1] == 1 and shape == (3, *x.shape[2:]):
        return x.repeat(3, 1)
    # With one channel, flattening has only one order.
    grey = (x.ndim == 4 and x.shape[1] == 1 and len(shape) < 3) or (x.ndim == 2 and len(shape) == 3 and shape[0] == 1)
    if grey and x[0].size == math.prod(shape):
        return x.reshape(len(x), *shape)
    raise ValueError(f"Inputs of shape {x.shape[1:]} cannot be brought to --input-shape {shape} in just one way.")


def _saved_range(x: np.ndarray, clip: Range | None) -> Range:
    low, high = float(x.min()), float(x.max())
    if not math.isfinite(low + high):
        raise ValueError("The inputs hold NaN or infinite values.")
    if low >= 0 and 127 < high <= 255 and all((block == np.round(block)).all() for block in blocks(x)):
        return 0, 255
    if clip is not None and clip[0] <= low and high <= clip[1] and (low < 0 or high > 1):
        return clip
    if low >= 0 and high <= 1 and (clip is None or clip[0] == 0):
        return 0, 1
    raise ValueError(
        f"The images run from {low:g} to {high:g}, which fits several scales. Pass --data-range LOW HIGH with the "
        "values of black and white in the file, and --clip LOW HIGH with those that the model expects."
    )
