"""Vector operations on each row of a batch, whatever the shape of a row."""

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per row, shaped to broadcast against `like`."""
    return values.reshape(-1, *(1,) * (like.ndim - 1))


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).flatten(1).sum(1)


def length(v: Tensor, p: float = 2) -> Tensor:
    if p == torch.inf:
        return v.flatten(1).abs().amax(1)
    return torch.linalg.vector_norm(v.flatten(1), p, dim=1)


def rescaled(v: Tensor) -> Tensor:
    """Each row over its largest entry, so that its powers neither underflow nor overflow. Zero stays zero."""
    return v / per_row(length(v, torch.inf).clamp_min(torch.finfo(v.dtype).tiny), v)


def unit(v: Tensor, p: float = 2) -> Tensor:
    """Each row at Lp length 1. Zero stays zero."""
    v = rescaled(v)
    return v / per_row(length(v, p).clamp_min(torch.finfo(v.dtype).tiny), v)


def steepest(gradient: Tensor, p: float) -> Tensor:
    """The unit Lp vector whose inner product with `gradient` is largest."""
    if p == torch.inf:
        return gradient.sign()
    if p == 2:
        return unit(gradient)
    if p == 1:
        flat = gradient.flatten(1)
        top = flat.abs().argmax(1, keepdim=True)
        return torch.zeros_like(flat).scatter(1, top, flat.gather(1, top).sign()).view(gradient.shape)
    return unit(gradient.sign() * rescaled(gradient).abs() ** (1 / (p - 1)), p)
