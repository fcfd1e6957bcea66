"""The maths, in pure torch, on any function from a batch of inputs to logits."""

from art_geometry.geometry.bound import isometry_loss
from art_geometry.geometry.curvature import hessian_vector_product
from art_geometry.geometry.fisher import fisher_spectrum
from art_geometry.geometry.jacobians import jacobian
from art_geometry.geometry.penalties import isometry_penalty
from art_geometry.geometry.simplex import boundary_distance, fisher_rao_distance
from art_geometry.geometry.threat import ThreatModel

__all__ = [
    "ThreatModel",
    "boundary_distance",
    "fisher_rao_distance",
    "fisher_spectrum",
    "hessian_vector_product",
    "isometry_loss",
    "isometry_penalty",
    "jacobian",
]
