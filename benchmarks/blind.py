"""Three models by recipes that played no part in tuning the search, trained in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.common import CACHE, DEVICE, images, seed_all, wrap


def trades_loss(model, x, y):
    clean, x_adv = model(x), x + 0.001 * torch.randn_like(x)
    for _ in range(3):
        x_adv = x_adv.detach().requires_grad_()
        divergence = F.kl_div(model(x_adv).log_softmax(1), clean.detach().softmax(1), reduction="sum")
        x_adv = (x_adv + 0.05 * torch.autograd.grad(divergence, x_adv)[0].sign()).clamp(x - 0.1, x + 0.1).clamp(0, 1)
    divergence = F.kl_div(model(x_adv.detach()).log_softmax(1), clean.softmax(1), reduction="batchmean")
    return F.cross_entropy(clean, y) + 3 * divergence


def noise_loss(model, x, y):
    return F.cross_entropy(model(x + 0.5 * torch.randn_like(x)), y, label_smoothing=0.2)


def mixup_loss(model, x, y):
    share = torch.rand(())
    logits = model(share * x + (1 - share) * x.flip(0))
    return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.flip(0))


def pooled_net():
    blocks = [layer for a, b in ((1, 8), (8, 16)) for layer in (nn.Conv2d(a, b, 3), nn.LeakyReLU(0.1), nn.MaxPool2d(2))]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(400, 64), nn.LeakyReLU(0.1), nn.Linear(64, 10))


def smooth_mlp():
    hidden = [layer for a in (784, 200) for layer in (nn.Linear(a, 200), nn.LayerNorm(200), nn.GELU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))


def batchnorm_net():
    widths = ((3, 16), (16, 32), (32, 32))
    blocks = [layer for a, b in widths for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU6())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 10))


RECIPES = {
    "blind-trades": ("fashion", pooled_net, trades_loss),
    "blind-noise": ("mnist", smooth_mlp, noise_loss),
    "blind-mixup": ("cifar10", batchnorm_net, mixup_loss),
}


def load_blind(name):
    data, build, loss = RECIPES[name]
    x, y, x_test, y_test = images(data)
    seed_all(0)
    classifier, path = wrap(model := build(), x.shape[1:]), CACHE / f"{name}.pt"
    if not path.exists():
        inputs, labels = torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE)
        for rows in torch.cat([torch.randperm(len(x)) for _ in range(2)]).split(100):
            classifier.optimizer.zero_grad()
            loss(model, inputs[rows], labels[rows]).backward()
            classifier.optimizer.step()
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, map_location="cpu"))
    model.eval()
    return classifier, x_test, y_test
