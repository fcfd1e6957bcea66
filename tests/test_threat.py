import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from art_geometry.geometry import ThreatModel, vectors
from tests.support import DEVICE

norms = st.sampled_from([1, 1.5, 2, 3, 50, math.inf])
seeds = st.integers(0, 2**31)


def setting(seed, norm, boxed, scale=1.0):
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        x = scale * (1.4 * torch.rand(5, 12) - 0.2).clamp(0, 1)
        radius = scale * torch.rand(5, 12) * (torch.rand(12) > 0.3)
        return x, ThreatModel(norm, radius, (torch.tensor(0.0), torch.tensor(scale)) if boxed else None)


@given(seeds, norms, st.booleans(), st.sampled_from([1e-4, 1.0, 255.0]), st.sampled_from([0.01, 1, 100]))
def test_projection_is_allowed_and_idempotent(seed, norm, boxed, scale, reach):
    x, threat = setting(seed, norm, boxed, scale)
    projected = threat.project(x, x + reach * scale * torch.randn_like(x))
    in_radii = ((projected - x).double() / threat.radius).nan_to_num(0)
    assert threat.contains(x, projected).all() and (torch.linalg.vector_norm(in_radii, norm, dim=1) < 1.002).all()
    assert (projected == x)[threat.radius == 0].all()
    assert not boxed or (projected.min() >= 0 and projected.max() <= threat.box[1])
    assert_close(threat.project(x, projected), projected, rtol=0, atol=1e-3 * scale)


@given(seeds, norms)
def test_points_just_outside_are_not_contained(seed, norm):
    x, threat = setting(seed, norm, False)
    step = threat.ascent(x, torch.randn_like(x) * (threat.radius > 0.05))
    assert threat.contains(x, x + 0.999 * step).all() and not threat.contains(x, x + 1.001 * step).any()
    assert not threat.contains(x, x * torch.nan).any()


@given(seeds, norms, st.sampled_from([1e-30, 1.0, 1e30]))
def test_steepest_attains_the_dual_norm_at_any_scale(seed, norm, scale):
    gradient = setting(seed, norm, False)[0] - 0.4
    dual = 1 if norm == math.inf else math.inf if norm == 1 else norm / (norm - 1)
    direction = vectors.steepest(scale * gradient, norm)
    assert_close(vectors.dot(direction, gradient), torch.linalg.vector_norm(gradient, dual, dim=1))
    assert_close(vectors.length(direction, norm), torch.ones_like(gradient[:, 0]))
