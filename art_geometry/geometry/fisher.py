"""The Fisher metric pulled back to the input: ``B^T B``, with ``B = diag(s) (J - 1 p^T J)``."""

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.jacobians import Linearization, Model, over_rows
from art_geometry.geometry.simplex import root_probabilities, tangent_frame
from art_geometry.runtime.chunks import require_memory

type Scale = Tensor | float


def fisher_gram(at: Linearization, scale: Scale = 1.0, *, graph: bool = False) -> Tensor:
    """The paper's ``P J J^T P^T``, up to a rotation: (n, m, m) from m backward passes. `scale` multiplies J."""
    m = at.logits.shape[1] - 1
    what = f"The exact Fisher metric of {len(at.x)} inputs with {m + 1} classes"
    needed = m * (3 * (at.x.nbytes + at.logits.nbytes) + graph * at.activation_bytes)
    require_memory(needed, at.x.device, what, "Use probes=1, or fewer inputs at a time.")
    log_lengths, directions = tangent_frame(at.logits if graph else at.logits.detach(), m)
    factor = _pull_scaled(at, log_lengths.exp()[..., None] * directions, scale, graph)
    return factor @ factor.mT


def fisher_spectrum(f: Model, x: Tensor) -> Tensor:
    """The pullback Fisher metric's eigenvalues at each row, descending, of shape ``(n, c - 1)``."""
    return over_rows(f, x, lambda at, _: eigenvalues(fisher_gram(at)).flip(1).clamp_min(0))


def top_fisher_direction(at: Linearization, scale: Scale, rivals: int) -> Tensor:
    """The top eigenvector of ``B^T B``, up to length and sign, from the `rivals` most probable other classes."""
    log_lengths, directions = tangent_frame(at.logits.detach(), rivals)
    # Dividing by the longest cotangent keeps the direction where the probabilities underflow.
    cotangents = (log_lengths - log_lengths[:, :1]).exp()[..., None] * directions
    factor = vectors.rescaled(_pull_scaled(at, cotangents, scale, graph=False))
    top = torch.linalg.eigh((factor @ factor.mT).nan_to_num()).eigenvectors[..., -1]
    return (top[:, None] @ factor).reshape(at.x.shape)


def fisher_product(at: Linearization, v: Tensor, scale: Scale = 1.0) -> tuple[Tensor, Tensor]:
    """``B^T v``, differentiable, and ``B B^T v``, not, for `v` of shape (n, c) orthogonal to s."""
    s = root_probabilities(at.logits)
    pulled, pushed = at.pull_and_push(s * v, scale**2)
    s = s.detach()
    return scale * pulled, s * (pushed - (s**2 * pushed).sum(1, keepdim=True))


def fisher_metric_times(at: Linearization, v: Tensor) -> Tensor:
    """``B^T B v`` for `v` shaped like the inputs."""
    with torch.enable_grad():
        cotangent = torch.zeros_like(at.logits, requires_grad=True)
        pushed = at.gradient(at.pull(cotangent, graph=True), v, of=cotangent)
    p = at.logits.detach().softmax(1)
    return at.pull(p * (pushed - (p * pushed).sum(1, keepdim=True)))


def eigenvalues(symmetric: Tensor) -> Tensor:
    """Ascending eigenvalues, which are NaN for a matrix that is not finite, where LAPACK would raise."""
    broken = 0 * symmetric.detach().sum((-2, -1))[..., None]
    return torch.linalg.eigvalsh(symmetric.nan_to_num(0, 0, 0)) + broken


def _pull_scaled(at: Linearization, cotangents: Tensor, scale: Scale, graph: bool) -> Tensor:
    pulled = at.pull_each(cotangents, graph=graph).flatten(2)
    return pulled * scale.expand_as(at.x).flatten(1)[:, None] if isinstance(scale, Tensor) else pulled * scale
