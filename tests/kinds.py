"""The kinds of classifier that users bring, each tiny, with data that it can learn."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from art.defences import postprocessor, preprocessor
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import HuggingFaceClassifierPyTorch
from art.preprocessing.expectation_over_transformation import EoTGaussianNoisePyTorch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import models
from torchvision.models.mobilenetv3 import InvertedResidualConfig

from tests.support import DEVICE_TYPE, Apply, mlp, wrap

IMAGE, ROW = (3, 8, 8), (12,)


class Kind(NamedTuple):
    """`no_second_derivative` is what a refusal must name. With `penalty_trains`, only the ATRM classes refuse."""

    model: Callable[[], nn.Module]
    shape: tuple[int, ...] = ROW
    classes: int = 3
    low: Any = 0.0
    high: Any = 1.0
    options: Callable[[], dict] = dict
    no_second_derivative: str = ""
    penalty_trains: bool = False
    lr: float = 1e-2
    epochs: int = 16

    def classifier(self):
        options = {"clip_values": (self.low, self.high), "lr": self.lr} | self.options()
        if np.any(self.low != 0) or np.any(self.high != 1):
            options["preprocessing"] = (self.low, self.high - self.low)
        return wrap(self.model(), self.shape, self.classes, **options)

    def data(self, dtype, rows=48):
        rng, y = np.random.default_rng(0), np.arange(rows) % min(self.classes, 4) * (self.classes // 4 or 1)
        levels = rng.permuted(np.linspace(0.15, 0.85, self.classes)[:, None].repeat(np.prod(self.shape), 1), axis=0)
        unit = (levels[y] + rng.normal(0, 0.08, levels[y].shape)).clip(0, 1).reshape(rows, *self.shape)
        return (self.low + unit * (self.high - self.low)).astype(dtype), y


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + x**3 / 10

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + 0.3 * ctx.saved_tensors[0] ** 2)


class OnceCube(Cube):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return Cube.backward(ctx, grad)


class Squeezing(preprocessor.FeatureSqueezing):
    """Under numpy 2, ART's own returns float64, on which ART's predict fails."""

    def __call__(self, x, y=None):
        return super().__call__(x, y)[0].astype(x.dtype), y


class Quantize(PreprocessorPyTorch):
    def forward(self, x, y=None):
        return torch.round(32 * x) / 32, y

    def estimate_forward(self, x, y=None):
        return x


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(4, 12, batch_first=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Checkpointed(Apply):
    def forward(self, x):
        return checkpoint(self.function, x, use_reentrant=False)


def cnn(*middle):
    view = Apply(lambda h: h.view(len(h), -1))
    return nn.Sequential(nn.Conv2d(3, 6, 3), *middle, nn.ReLU(True), nn.MaxPool2d(2), view, nn.Linear(54, 3))


def resnet():
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 3)
    return model


def mobilenet():
    return models.MobileNetV3(
        [InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1)], 16, 3, norm_layer=nn.BatchNorm2d
    )


def hugging_face():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return ViTForImageClassification(
        ViTConfig(image_size=8, patch_size=4, num_labels=3, initializer_range=0.2, **sizes)
    )


def defended(defence, model=lambda: mlp(12, 3), shape=ROW, **more):
    return Kind(model, shape, options=lambda: {"preprocessing_defences": defence()}, **more)


def with_loss(model, loss, classes=3):
    return Kind(model, classes=classes, options=lambda: {"loss": loss()})


_WIDTHS = np.geomspace(0.01, 1000, 12, dtype=np.float32)
KINDS = {
    "Logits": Kind(lambda: mlp(12, 3)),
    "Log-probabilities": with_loss(lambda: mlp(12, 3, nn.LogSoftmax(1)), nn.NLLLoss),
    "Probabilities": Kind(lambda: mlp(12, 3, nn.Softmax(1))),
    "Probabilities without a softmax": with_loss(
        lambda: mlp(12, 3, Apply(lambda z: z.exp() / z.exp().sum(1, True))), nn.MSELoss
    ),
    "One logit": with_loss(lambda: mlp(12, 1, Apply(torch.squeeze)), nn.BCEWithLogitsLoss, 2),
    "One sigmoid": with_loss(lambda: mlp(12, 1, nn.Sigmoid()), nn.BCELoss, 2),
    "2 classes": Kind(lambda: mlp(12, 2), classes=2),
    "10 classes": Kind(lambda: mlp(12, 10), classes=10, epochs=25),
    "1,000 classes, on 12 features": Kind(lambda: mlp(12, 1000), classes=1000, epochs=50),
    "Channels first": Kind(cnn, IMAGE),
    "Channels last": Kind(lambda: nn.Sequential(Apply(lambda x: x.permute(0, 3, 1, 2).contiguous()), cnn()), (8, 8, 3)),
    "Range 0 to 255": Kind(cnn, IMAGE, high=255.0),
    "Range -1 to 1": Kind(cnn, IMAGE, low=-1.0),
    "Range per feature": Kind(lambda: mlp(12, 3), low=-_WIDTHS, high=_WIDTHS),
    "No clip_values": Kind(lambda: mlp(12, 3), options=lambda: {"clip_values": None}),
    "float64": Kind(lambda: cnn().double(), IMAGE),
    "Mean and std per channel": Kind(cnn, IMAGE, options=lambda: {"preprocessing": ([0.4, 0.5, 0.6], [0.5, 0.4, 0.6])}),
    "Torch defence": defended(lambda: Quantize(device_type=DEVICE_TYPE), cnn, IMAGE),
    "Numpy defence": defended(lambda: Squeezing((0, 1), 8, True), no_second_derivative="Squeezing"),
    "Numpy defence, in predict only": defended(
        lambda: Squeezing((0, 1), 8), no_second_derivative="Squeezing", penalty_trains=True
    ),
    "Mixup": defended(lambda: preprocessor.MixupPyTorch(3, 0.2, device_type=DEVICE_TYPE)),
    "Label smoothing": defended(preprocessor.LabelSmoothing),
    "More rows in fit": defended(lambda: preprocessor.GaussianAugmentation(0.05, True, 0.5, None, True, False)),
    "More rows in predict": defended(lambda: EoTGaussianNoisePyTorch(2, (0, 1), (1e-7, 2e-7)), cnn, IMAGE),
    "Postprocessor": Kind(lambda: mlp(12, 3), options=lambda: {"postprocessing_defences": postprocessor.Rounded(3)}),
    "BatchNorm and dropout": Kind(lambda: cnn(nn.BatchNorm2d(6), nn.Dropout(0.1)), IMAGE),
    "ResNet": Kind(resnet, IMAGE, lr=1e-3),
    "DenseNet": Kind(lambda: models.DenseNet(4, (1, 1), 8, 2, num_classes=3), IMAGE),
    "MobileNetV3": Kind(mobilenet, IMAGE, lr=5e-3, epochs=40),
    "ViT": Kind(lambda: models.VisionTransformer(8, 4, 1, 2, 16, 16, num_classes=3), IMAGE),
    "LSTM": Kind(lambda: Recurrent(nn.LSTM), (3, 4), lr=3e-2),
    "GRU": Kind(lambda: Recurrent(nn.GRU), (3, 4), lr=3e-2),
    "Autograd function": Kind(lambda: mlp(12, 3, activation=lambda: Apply(Cube.apply))),
    "Autograd function, once differentiable": Kind(
        lambda: mlp(12, 3, activation=lambda: Apply(OnceCube.apply)), no_second_derivative="Layer '2'"
    ),
    "Activation checkpointing": Kind(lambda: Checkpointed(cnn()), IMAGE),
    "torch.compile": Kind(lambda: torch.compile(mlp(12, 3), backend="aot_eager")),
    "Hugging Face": Kind(hugging_face, IMAGE, options=lambda: {"cls": HuggingFaceClassifierPyTorch}),
}
