"""Published image classifiers, each with its own size, crop, normalization and class names."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import nn
lazy from torchvision import models

from art_geometry.loading.classes import Classes
from art_geometry.loading.photos import Transform

_IMAGENET_CLASSES, _FIRST_IMAGENET_CLASS = 1000, "tench"
_PROBE_SHAPE = (300, 400, 3)


class Published(NamedTuple):
    """`transform` takes a photo to channels first in [0, 1]. Normalizing comes after the attacker's change."""

    model: nn.Module
    transform: Transform
    description: str
    mean: Sequence[float] | np.ndarray
    std: Sequence[float] | np.ndarray
    classes: Classes | None


def published(spec: str, *, pretrained: bool = True, nb_classes: int | None = None) -> Published | None:
    """The model that `hub:NAME` names, or None for any other `spec`. `nb_classes` sizes one that is not pretrained."""
    hub, _, name = spec.partition(":")
    return _HUBS[hub](name, pretrained, None if pretrained else nb_classes) if hub in _HUBS and name else None


def _timm(name: str, pretrained: bool, nb_classes: int | None) -> Published:
    timm = _library("timm", extra="timm")
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=nb_classes)
    except RuntimeError as error:
        raise ValueError(f"timm could not load {name!r}: {error}") from None
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config | {"mean": (0.0,), "std": (1.0,)})
    size = "x".join(map(str, config["input_size"][1:]))
    description = f"timm's {config['interpolation']} resize and {config['crop_pct']:.1%} crop, to {size}"

    names, subset = model.pretrained_cfg.get("label_names"), timm.data.infer_imagenet_subset(model)
    classes = Classes(names) if names else _imagenet(subset) if subset else None
    return Published(model, transform, description, config["mean"], config["std"], classes)


def _hugging_face(name: str, pretrained: bool, nb_classes: int | None) -> Published:
    transformers = _library("transformers", extra="hf")
    processor, auto = (
        transformers.AutoImageProcessor.from_pretrained(name),
        transformers.AutoModelForImageClassification,
    )
    if pretrained:
        model, loading = auto.from_pretrained(name, output_loading_info=True)
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(f"{name} is not a trained image classifier: it has no weights for {missing[0]}.")
    else:
        sized = {"num_labels": nb_classes} if nb_classes else {}
        model = auto.from_config(transformers.AutoConfig.from_pretrained(name, **sized))

    def pixels(image: Image.Image, **options: Any) -> np.ndarray:
        return np.asarray(processor(image, return_tensors="pt", **options)["pixel_values"][0])

    # Processors differ in how they scale and normalize, so the map from [0, 1] is measured on black and on white.
    unscaled = partial(pixels, do_rescale=False, do_normalize=False)
    black, white = (pixels(Image.new("RGB", _PROBE_SHAPE[:2], colour)).mean((1, 2)) for colour in ("black", "white"))
    mean, std = -black / (white - black), 1 / (white - black)
    probe = Image.fromarray(np.random.default_rng(0).integers(256, size=_PROBE_SHAPE, dtype=np.uint8))
    if not np.allclose((unscaled(probe).T / 255 - mean) / std, pixels(probe).T, atol=1e-3):
        raise ValueError(f"The preprocessing of {name} is more than a resize and a normalization. Use file.py:factory.")

    description = f"the resize and crop of {type(processor).__name__}, to {'x'.join(map(str, pixels(probe).shape[1:]))}"
    classes = _named([model.config.id2label[position] for position in range(model.config.num_labels)])
    return Published(model.float(), lambda image: unscaled(image) / np.float32(255), description, mean, std, classes)


def _torchvision(name: str, pretrained: bool, nb_classes: int | None) -> Published:

    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {name!r}. They are: {', '.join(models.list_models(models))}.")
    weights = models.get_model_weights(name)["DEFAULT"]
    sized = {"num_classes": nb_classes} if nb_classes else {}
    try:
        model = models.get_model(name, weights=weights if pretrained else None, **sized)
    except OSError as error:
        raise OSError(f"Could not download torchvision's weights for {name}. Pass --weights. {error}") from None
    own, transform = weights.transforms(), weights.transforms(mean=(0.0,), std=(1.0,))
    description = (
        f"torchvision's {own.interpolation.value} resize to {own.resize_size[0]} and crop to {own.crop_size[0]}"
    )
    return Published(model, transform, description, own.mean, own.std, _named(weights.meta["categories"]))


_HUBS: dict[str, Callable[[str, bool, int | None], Published]] = {
    "timm": _timm,
    "hf": _hugging_face,
    "torchvision": _torchvision,
}


def _named(names: list[str]) -> Classes:
    """timm knows ImageNet's synsets. A name such as "tabby, tabby cat" lists synonyms."""
    is_imagenet = len(names) == _IMAGENET_CLASSES and names[0].startswith(_FIRST_IMAGENET_CLASS)
    if is_imagenet and importlib.util.find_spec("timm"):
        return _imagenet("imagenet-1k", names)
    return Classes([name.split(", ")[0] for name in names], [[name, *name.split(", ")] for name in names])


def _imagenet(subset: str, own_names: list[str] | None = None) -> Classes:
    info = _library("timm.data", extra="timm").ImageNetInfo(subset)
    synonyms = [info.index_to_description(position).split(", ") for position in range(info.num_classes())]
    aliases = [[*words, synset] for words, synset in zip(synonyms, info.label_names(), strict=True)]
    for others, own in zip(aliases, own_names or (), strict=False):
        others.append(own)
    return Classes([words[0] for words in synonyms], aliases)


def _library(name: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"This model needs {error.name}. Install it, or art-geometry[{extra}].") from None
