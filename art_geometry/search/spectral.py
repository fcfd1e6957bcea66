"""The one-step spectral attack of Zhao et al. (2019)."""

import torch

from art_geometry.geometry import vectors
from art_geometry.geometry.fisher import top_fisher_direction
from art_geometry.geometry.simplex import error_log_odds
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points

MOST_RIVALS = 32


def spectral_step(model: SearchModel, points: Points) -> Found:
    x, labels, threat = points.x, points.labels, points.threat
    direction = top_fisher_direction(model.linearize(x, twice=False), vectors.rescaled(threat.radius), MOST_RIVALS)
    size = vectors.length(direction, torch.inf)
    ahead, behind = (threat.project(x, x + threat.ascent(x, sign * direction.nan_to_num(0))) for sign in (1, -1))
    with torch.no_grad():
        forwards = error_log_odds(model(ahead), labels) >= error_log_odds(model(behind), labels)
    flat = (size == 0) & threat.movable
    return Found(torch.where(vectors.per_row(forwards, x), ahead, behind), failed=~size.isfinite(), flat=flat)
