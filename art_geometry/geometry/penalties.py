"""The partial-isometry penalty of Shi-Garrier, Bouaynaya and Delahaye (2024), exact or with probes."""

from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from art_geometry.geometry import vectors
from art_geometry.geometry.fisher import Scale, eigenvalues, fisher_gram, fisher_product
from art_geometry.geometry.jacobians import Linearization, Model, on_rows, over_rows
from art_geometry.geometry.simplex import distance_to_uniform, root_probabilities


def isometry_penalty(
    f: Model,
    x: Tensor,
    radius: float | Tensor,
    *,
    probes: int | None = None,
    condition: str = "isometry",
    matrix_norm: str = "fro",
    mask: Tensor | None = None,
) -> Tensor:
    """Eq. 24 for each row, ``|P J J^T P^T - (delta / radius)^2 I| / (c - 1)^2``, differentiable in `f`'s weights.

    Args:
        f: Maps a batch to logits. BatchNorm's running statistics are left alone.
        x: The batch.
        radius: The paper's epsilon, an L2 length. A tensor that broadcasts against `x` gives the semi-axes of an
            ellipsoid in its place.
        probes: None is exact, at c - 1 backward passes. An integer costs the same for any c: the number of random
            directions v in the estimate ``sqrt(c - 1) mean |D v|`` of the Frobenius norm, or of power steps for
            the spectral norm and the bound. The bound's steps start at the runner-up class, and may number 0.
        condition: "isometry", or "bound" (Proposition 2), which penalizes only the top eigenvalue's excess.
        matrix_norm: "fro" or "spectral".
        mask: Zero on the features that an attacker cannot change.

    Examples:
        >>> model = torch.nn.Linear(8, 3)
        >>> isometry_penalty(model, torch.randn(4, 8), radius=2.0).shape
        torch.Size([4])
    """
    penalty = IsometryPenalty(probes, condition, matrix_norm)
    radii, movable = semi_axes(radius, x), movable_features(mask, x)
    graph = torch.is_grad_enabled()

    def work(at: Linearization, chunk: slice) -> Tensor:
        with torch.enable_grad():
            values = penalty(at, radii[chunk], movable[chunk])
        return values if graph else values.detach()

    return over_rows(f, x, work) if probes is None else on_rows(f, x, work, slice(None))


def semi_axes(radius: float | Tensor, x: Tensor, name: str = "radius") -> Tensor:
    """A user's `radius`, checked and shaped like `x`."""
    radii = torch.as_tensor(radius, dtype=torch.float64, device=None if isinstance(radius, Tensor) else "cpu")
    # Reading a value off an accelerator would stall the caller's training loop.
    if radii.device.type == "cpu" and not (radii.isfinite().all() and radii.min() >= 0 and radii.max() > 0):
        raise ValueError(f"{name} must be positive and finite, got {radius}.")
    return radii.to(x.dtype).to(x.device).expand_as(x)


def movable_features(mask: Tensor | None, x: Tensor) -> Tensor:
    return torch.ones_like(x) if mask is None else (torch.as_tensor(mask, device=x.device) != 0).expand_as(x)


def mean_radius(radii: Tensor) -> Tensor:
    """The root mean square of each row's semi-axes."""
    return radii.flatten(1).square().mean(1).sqrt()


@dataclass(frozen=True)
class IsometryPenalty:
    """The norm of ``D = B B^T - k (I - s s^T)``, which equals that of the matrix in Eq. 24, over m^2."""

    probes: int | None = None
    condition: str = "isometry"
    matrix_norm: str = "fro"

    def __post_init__(self) -> None:
        least = 0 if self.condition == "bound" else 1
        if self.probes is not None and (not isinstance(self.probes, Integral) or self.probes < least):
            raise ValueError(f"probes must be None (exact) or an integer of at least {least}, got {self.probes!r}.")
        if self.condition not in ("isometry", "bound"):
            raise ValueError(f"condition must be 'isometry' or 'bound', got {self.condition!r}.")
        if self.matrix_norm not in ("fro", "spectral"):
            raise ValueError(f"matrix_norm must be 'fro' or 'spectral', got {self.matrix_norm!r}.")

    def __call__(self, at: Linearization, radii: Tensor, movable: Scale = 1.0) -> Tensor:
        """`radii` has a batch axis and broadcasts against the inputs."""
        m = at.logits.shape[1] - 1
        if m < 1:
            raise ValueError("f must return at least two logits; for one logit z, return the pair (0, z).")
        radius = mean_radius(radii)
        # In units of the radius the terms are of order 1, whatever the units of x.
        scale, k = radii * movable, distance_to_uniform(at.logits) ** 2
        if self.probes is None:
            return self.of_gram(fisher_gram(at, scale, graph=True), at.logits, radius)
        if self.condition == "bound":
            value = _bound_by_power_steps(at, scale, k, self.probes)
        elif self.matrix_norm == "spectral":
            value = _defect_along(at, scale, k, _power_steps(at, scale, k, torch.randn_like(at.logits), self.probes))
        else:
            samples = [_defect_along(at, scale, k, torch.randn_like(at.logits)) for _ in range(self.probes)]
            value = m**0.5 * torch.stack(samples).mean(0)
        return value / (m * radius) ** 2

    def of_gram(self, gram: Tensor, logits: Tensor, radius: Tensor | float) -> Tensor:
        """The exact penalty, from `fisher_gram` in units of the radius."""
        if self.condition == "bound" or self.matrix_norm == "spectral":
            return self.of_spectrum(eigenvalues(gram), logits, radius)
        # The Frobenius norm needs no eigenvalues: it is the same in any basis.
        off_diagonal = gram - torch.diag_embed(gram.diagonal(dim1=1, dim2=2))
        return self.of_spectrum(gram.diagonal(dim1=1, dim2=2), logits, radius, off_diagonal.flatten(1))

    def of_spectrum(self, values: Tensor, logits: Tensor, radius: Tensor | float, *off_diagonal: Tensor) -> Tensor:
        """Eq. 24 from that matrix's eigenvalues, or from its diagonal and its other entries."""
        excess = values - distance_to_uniform(logits)[:, None] ** 2
        if self.condition == "bound":
            norm = excess.amax(1).relu()
        else:
            norm = vectors.length(torch.cat([excess, *off_diagonal], 1), 2 if self.matrix_norm == "fro" else torch.inf)
        return norm / (values.shape[1] * radius) ** 2


def _tangent(at: Linearization, v: Tensor) -> Tensor:
    s = root_probabilities(at.logits)
    return v - s * vectors.dot(s, v)[:, None]


def _unit_tangent(at: Linearization, v: Tensor) -> Tensor:
    return torch.nn.functional.normalize(_tangent(at, v), dim=1)


def _defect_along(at: Linearization, scale: Scale, k: Tensor, direction: Tensor) -> Tensor:
    """``|D v|``, written as ``<r, D v>`` with r constant, which has its gradient too and needs no graph for B u."""
    v = _unit_tangent(at, direction)
    pulled, image = fisher_product(at, v, scale)
    r = _tangent(at, vectors.unit(image - (k[:, None] * v).detach()))
    pulled_r = scale * at.pull(root_probabilities(at.logits) * r, graph=True)
    return vectors.dot(pulled_r, pulled) - k * vectors.dot(r, v)


def _power_steps(at: Linearization, scale: Scale, shift: Tensor, v: Tensor, steps: int) -> Tensor:
    """Moves `v` towards the dominant eigenvector of ``B B^T - shift``."""
    with torch.no_grad():
        for _ in range(steps):
            v = _unit_tangent(at, v)
            v = vectors.unit(fisher_product(at, v, scale)[1] - shift[:, None] * v)
    return v


def _bound_by_power_steps(at: Linearization, scale: Scale, k: Tensor, steps: int) -> Tensor:
    runner_up = torch.zeros_like(at.logits).scatter(1, at.logits.topk(2).indices[:, 1:], 1.0)
    v = _unit_tangent(at, _power_steps(at, scale, torch.zeros_like(k), runner_up, steps))
    pulled = scale * at.pull(root_probabilities(at.logits) * v, graph=True)
    return (vectors.dot(pulled, pulled) - k).relu()
