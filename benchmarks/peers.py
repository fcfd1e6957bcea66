"""What users have today: other libraries, and plain PyTorch written the obvious way."""

import contextlib
import functools
import io

import pyautoattack
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import AdversarialTrainer

from benchmarks.common import DEVICE


def tensors(x, y):
    return torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE)


def jacobian_by_loop(model, x, graph=True):
    x = x.clone().requires_grad_()
    logits = model(x)
    columns = [torch.autograd.grad(column.sum(), x, retain_graph=True, create_graph=graph)[0] for column in logits.T]
    return logits, torch.stack(columns, 1).flatten(2)


def jacobian_by_jacrev(model, x, graph=True):
    def logits_twice(row):
        return (model(row[None])[0],) * 2

    with torch.set_grad_enabled(graph):
        jacobian, logits = torch.func.vmap(torch.func.jacrev(logits_twice, has_aux=True))(x)
    return logits, jacobian.flatten(2)


def fisher_gram(logits, jacobian):
    p = logits.softmax(1)
    factor = (logits.log_softmax(1) / 2).exp()[..., None] * (jacobian - p[:, None] @ jacobian)
    return factor @ factor.mT


@contextlib.contextmanager
def statistics_held(model, x):
    """Each BatchNorm normalizes by the statistics of `x`, which are constant in later inputs but not in the weights."""
    layers, statistics = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)], {}

    def record(layer, args):
        statistics[layer] = torch.var_mean(args[0], (0, 2, 3), correction=0, keepdim=True)

    def normalize(layer, h):
        variance, mean = statistics[layer]
        scale = layer.weight[:, None, None] * (variance + layer.eps).rsqrt()
        return h * scale + (layer.bias[:, None, None] - mean * scale)

    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    if layers:
        model(x)
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        layer.forward = functools.partial(normalize, layer)
    yield
    for layer in layers:
        del layer.forward


def train(classifier, x, y, batch_size, differentiate=None):
    """Plain steps, or with `differentiate`, steps with the exact isometry penalty."""
    model, optimizer = classifier.model.train(), classifier.optimizer
    for inputs, labels in zip(*(part.split(batch_size) for part in tensors(x, y)), strict=True):
        optimizer.zero_grad()
        if differentiate is None:
            loss = F.cross_entropy(model(inputs), labels)
        else:
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), statistics_held(model, inputs):
                logits, jacobian = differentiate(model, inputs)
            s = (logits.log_softmax(1) / 2).exp()
            k = (4 * torch.asin((s - s.shape[1] ** -0.5).norm(dim=1) / 2) / 5.6) ** 2
            target = k[:, None, None] * (torch.eye(s.shape[1], device=DEVICE) - s[..., None] * s[:, None])
            penalty = (fisher_gram(logits, jacobian) - target).norm(dim=(1, 2)).mean()
            loss = F.cross_entropy(logits, labels) + 0.8 * penalty
        loss.backward()
        optimizer.step()


def art_pgd(classifier, eps, batch_size):
    return ProjectedGradientDescent(
        classifier, eps=eps, eps_step=eps / 4, max_iter=10, batch_size=batch_size, verbose=False
    )


def art_pgd_training(classifier, x, y, batch_size, eps):
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bars cannot be turned off
        trainer = AdversarialTrainer(classifier, art_pgd(classifier, eps, batch_size), ratio=1.0)
        trainer.fit(x, y, batch_size=batch_size, nb_epochs=1)


def torchattacks_pgd(model, x, y, eps):
    import torchattacks

    return torchattacks.PGD(model, eps, eps / 4, 10, random_start=False)(*tensors(x, y)).cpu().numpy()


def plain_pgd(model, x, y, eps):
    x, y = tensors(x, y)
    x_adv = x
    for _ in range(10):
        x_adv = x_adv.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(x_adv), y), x_adv)
        x_adv = (x_adv.detach() + eps / 4 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return x_adv.cpu().numpy()


def spectrum(model, x, differentiate):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        gram = fisher_gram(*(part.detach() for part in differentiate(model, torch.tensor(x, device=DEVICE), False)))
    return torch.linalg.eigvalsh(gram.double()).cpu().numpy()


def autoattack_survivors(model, x, y, eps):
    x, y = tensors(x, y)
    return int(
        (pyautoattack.AutoAttack(model, eps=eps, seed=0, device=DEVICE).run_standard_evaluation(x, y)[1] == y).sum()
    )
