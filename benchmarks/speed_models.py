"""The models on which calls are timed. The ImageNet ones come from timm, with their pretrained weights."""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision.transforms import Normalize

from benchmarks import zoo
from benchmarks.common import wrap


class Model(NamedTuple):
    """`source` is a name in the zoo, or timm's. `evaluated` is the number of points for the standard protocol."""

    source: str
    eps: float
    points: int
    classes: int = 10
    rounds: int = 2
    evaluated: int = 0
    training_batch: int = 0
    training_steps: int = 0


def imagenet(source, eps, points=16):
    return Model(source, eps, points, classes=1000)


MODELS = {
    "small": Model("undefended", 0.08, 1024, rounds=3, evaluated=100, training_batch=128, training_steps=12),
    "lenet": Model("lenet-isometry", 0.15, 512, rounds=3, evaluated=24, training_batch=64, training_steps=16),
    "resnet18-32": Model("resnet18", 1 / 255, 64, training_batch=16, training_steps=3),
    "resnet18-224": imagenet("resnet18.a1_in1k", 0.06 / 255, points=32),
    "resnet50": imagenet("resnet50.a1_in1k", 0.06 / 255, points=8),
    "vit-tiny": imagenet("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 0.1 / 255),
    "efficientnet-b0": imagenet("efficientnet_b0.ra_in1k", 0.06 / 255),
    "convnext-atto": imagenet("convnext_atto.d2_in1k", 0.1 / 255),
}


def photo_crops(count):
    """Of the two photos that come with scikit-learn."""
    photos, corners = load_sample_images().images, np.random.default_rng(0).integers((200, 400), size=(count, 2))
    crops = [photos[i % 2][top : top + 224, left : left + 224] for i, (top, left) in enumerate(corners)]
    return np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2) / np.float32(255))


def load(name):
    """The classifier, inputs and labels. An ImageNet model's labels are its own predictions."""
    spec = MODELS[name]
    if spec.classes == 10:
        classifier, x, y = zoo.load(spec.source)
        return classifier, x[: spec.points], y[: spec.points]
    import timm  # the manual's tables import this module, and do not need it

    network = timm.create_model(spec.source, pretrained=True)
    model = nn.Sequential(Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network).eval()
    classifier, x = wrap(model, (3, 224, 224), spec.classes), photo_crops(spec.points)
    return classifier, x, classifier.predict(x).argmax(1)
