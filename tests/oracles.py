"""The papers' formulas as printed, one sample at a time, in float64. Nothing here imports the package."""

import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian


def isometry_terms(f, x, radius):
    """P J J^T P^T and delta^2 / eps^2, by the isometry paper's Eq. 29 and 33."""
    theta = f(x[None])[0].softmax(0)
    J = jacobian(lambda v: f(v[None])[0].softmax(0)[:-1], x).flatten(1)
    tau = 2 * theta[:-1].sqrt() / (1 - theta[-1].sqrt())
    P = torch.diag(1 / theta[:-1].sqrt()) - tau[:, None] / (2 * theta[-1].sqrt())
    delta = 2 * torch.arccos((theta / len(theta)).sqrt().sum())
    return (P @ J @ J.T @ P.T).detach(), (delta / radius).detach() ** 2


def isometry_defect(f, x, radius):
    gram, k = isometry_terms(f, x, radius)
    return gram - k * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)


def equation_24(f, x, radius, order="fro"):
    defect = isometry_defect(f, x, radius)
    return torch.linalg.matrix_norm(defect, order) / len(defect) ** 2


def fisher_metric(f, x):
    """The expected outer product of the score."""
    scores = jacobian(lambda v: f(v[None])[0].log_softmax(0), x).flatten(1)
    return scores.T @ (f(x[None])[0].softmax(0).detach()[:, None] * scores)


def loss_gradient(f, x, label):
    return jacobian(lambda v: F.cross_entropy(f(v[None]), label[None]), x).flatten()


def loss_hessian(f, x, label):
    return hessian(lambda v: F.cross_entropy(f(v[None]), label[None]), x).reshape(x.numel(), -1)


def algorithm_2(f, x, label, zeta=1e-6):
    """ATRM's direction, and whether the curvature along the gradient is positive."""
    g0 = loss_gradient(f, x, label)
    g1 = loss_gradient(f, x + zeta * g0.view(x.shape), label)
    y, s = g1 - g0, zeta * g0
    rho = 1 / (y @ s)
    alpha = rho * s @ g1
    q = g1 - alpha * y
    return q + (alpha - rho * y @ q) * s, bool(rho > 0)


def damped_hessian(f, x, label, damping):
    values, vectors = torch.linalg.eigh(loss_hessian(f, x, label))
    return vectors @ torch.diag(values.abs() + damping * values.abs().max()) @ vectors.T


def bfgs_matrix(f, x, label):
    """Eq. 34, with the secant pair's limit."""
    n = F.normalize(loss_gradient(f, x, label), dim=0)
    h = loss_hessian(f, x, label) @ n
    return torch.eye(len(n), dtype=n.dtype, device=n.device) + torch.outer(h, h) / (h @ n).abs() - torch.outer(n, n)


def equation_17(metric, gradient, sigma, p):
    values, vectors = torch.linalg.eigh(metric)
    inverse_root = vectors @ torch.diag(values**-0.5) @ vectors.T
    u = gradient @ inverse_root
    if p == torch.inf:
        return sigma * u.sign() @ inverse_root
    return sigma * (u.sign() * (u.abs() / u.norm(p / (p - 1))) ** (1 / (p - 1))) @ inverse_root
