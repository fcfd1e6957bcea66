"""The papers' networks. Each takes channels-first images in [0, 1] and returns logits."""

from torch import nn
lazy from torchvision import models, transforms


def small_net(nb_classes: int = 10, *, channels: int = 1, side: int = 28, batchnorm: bool = False) -> nn.Sequential:
    """Two strided convolutions and a hidden layer of 100: quick enough for tuning on a CPU."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32)):
        layers.append(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1))
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()] if batchnorm else [nn.ReLU()]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, nb_classes)
    )


def lenet(nb_classes: int = 10, *, channels: int = 1, side: int = 28) -> nn.Sequential:
    """The isometry paper's MNIST network."""
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * ((side - 4) // 2) ** 2, 128),
        nn.ReLU(),
        nn.Linear(128, nb_classes),
    )


def conv_small(nb_classes: int = 10, *, channels: int = 1, side: int = 28) -> nn.Sequential:
    """Conv-Small of Rasmus et al. (2015), ATRM's MNIST baseline. Global pooling makes it fit any `side`."""
    return nn.Sequential(
        *_block(channels, 32, 5, 4),
        nn.MaxPool2d(2),
        *_block(32, 64, 3, 0),
        *_block(64, 64, 3, 2),
        nn.MaxPool2d(2),
        *_block(64, 128, 3, 0),
        *_block(128, 10, 1, 0),
        *_head(10, nb_classes),
    )


def conv_large(nb_classes: int = 10, *, channels: int = 3, side: int = 32) -> nn.Sequential:
    """conv-large of Miyato et al. (2018), ATRM's CIFAR-10 and SVHN baseline. It fits any `side` from 12."""
    layers: list[nn.Module] = []
    for width in (128, 256):
        for _ in range(3):
            layers += _block(channels, width, 3, 1, slope=0.1)
            channels = width
        layers += [nn.MaxPool2d(2), nn.Dropout(0.5)]
    for inputs, outputs, kernel in ((256, 512, 3), (512, 256, 1), (256, 128, 1)):
        layers += _block(inputs, outputs, kernel, 0, slope=0.1)
    return nn.Sequential(*layers, *_head(128, nb_classes))


def densenet121(nb_classes: int = 10, *, channels: int = 3, side: int = 32, pretrained: bool = False) -> nn.Sequential:
    """torchvision's DenseNet-121 behind ImageNet's normalization. `pretrained` downloads its ImageNet weights."""

    if channels != 3 or side < 29:
        raise ValueError(f"DenseNet-121 needs colour images of at least 29 pixels, got {channels} x {side} x {side}.")
    network = models.densenet121(weights="IMAGENET1K_V1" if pretrained else None)
    network.classifier = nn.Linear(network.classifier.in_features, nb_classes)
    return nn.Sequential(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), network)


def _block(inputs: int, outputs: int, kernel: int, padding: int, slope: float = 0.0) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(slope) if slope else nn.ReLU()]


def _head(features: int, nb_classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, nb_classes)]
