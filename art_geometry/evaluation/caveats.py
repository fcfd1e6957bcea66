"""Reasons to doubt a figure, each with the next step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from art_geometry.adapter.decisions import DRAWS
from art_geometry.evaluation.standings import Standings
from art_geometry.evaluation.tables import is_table
from art_geometry.geometry import ThreatModel
from art_geometry.reporting.caveats import Caveat, Doubt
from art_geometry.runtime import ranks
from art_geometry.runtime.randomness import seeded
from art_geometry.search.descent import Descent, Start
from art_geometry.search.margin import MarginSearch, Round
from art_geometry.search.pairs import Pairs
from art_geometry.search.stages import StageKind

_UNBOUNDED_POINTS = 8
# No random start: with no limit, noise alone would flip any model.
_UNBOUNDED_ROUNDS = (Round(Descent(steps=12, stride=0.5), rivals=3), Round(Descent(steps=24, stride=0.1), rivals=3))
_TRUE_STEP = Descent(steps=1, stride=1)
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_ADAPTIVE = "The true robust accuracy may be lower."


def caveats(standings: Standings, *, white_box: bool) -> list[Caveat]:
    found = [*_about_the_model(standings), *_about_eps(standings)]
    if white_box:
        return [*found, *_about_the_attacks(standings), *_about_an_unbounded_attack(standings)]
    transfer = (
        "the attacker never saw this model's weights, so the figure is far above its robustness to one who does. "
        "Use the default protocol for that."
    )
    return [Caveat(Doubt.TRANSFER_ONLY, transfer), *found]


def eps_share(standings: Standings) -> float | None:
    """The largest eps over the input's range: `clip_values`, or else the range of the data."""
    radius, width = standings.threat.radius.amax(0), _width(standings)
    shares = (radius / width)[(width > 0).expand_as(radius / width)]
    return float(shares.max()) if len(shares) else None


def _width(standings: Standings) -> torch.Tensor:
    box, x = standings.threat.box, standings.run.x
    observed = standings.run.network.tensor(np.array(float(x.max()) - float(x.min())))
    return observed if box is None else torch.where((box[1] - box[0]).isfinite(), box[1] - box[0], observed)


def _about_the_model(standings: Standings) -> Iterator[Caveat]:
    run = standings.run
    if len(np.unique(run.predicted)) == 1 < len(np.unique(run.labels)) and run.predicted[0] >= 0:
        yield Caveat(
            Doubt.CONSTANT_PREDICTOR,
            f"the model gives class {run.predicted[0]} to every point, so its robust accuracy "
            "is only that class's share of the data. Check that the weights were loaded and that training converged.",
        )
    if run.decisions.randomized:
        yield Caveat(
            Doubt.RANDOMIZED,
            f"predict varies between calls, so each verdict rests on {DRAWS} draws, and a point is "
            "robust only if nine in ten are right. If this is not intended, look for dropout or noise that stays on "
            "in eval mode.",
        )
    if any(call.function in _DIFFERENTIATING for call in run.network.trial.calls):
        yield Caveat(
            Doubt.DYNAMIC,
            "the model takes gradients while it predicts, and the attacks may not see how its steps depend on the "
            f"input. {_ADAPTIVE} Pass surrogate= with a copy that lacks those steps, or add an attack made for it.",
        )
    undecided = np.count_nonzero(standings.failed & (standings.standing | (run.predicted < 0)))
    if undecided:
        yield Caveat(
            Doubt.NON_FINITE,
            f"the outputs or gradients were NaN or infinite on {undecided} points, which do not "
            "count as robust. Look for a log, root or division at zero in the model or its preprocessing.",
        )


def _about_eps(standings: Standings) -> Iterator[Caveat]:
    threat, x = standings.threat, standings.run.x
    eps, width, share = float(threat.radius.max()), _width(standings), eps_share(standings)
    if share is None or width.min() != width.max() or eps == 0 or is_table(standings.run):
        return
    if share >= 0.5 * x[0].size ** (1 / threat.norm):
        yield Caveat(
            Doubt.EPS_SCALE,
            f"{eps:g} reaches across the whole input range of {float(width.max()):g}. If it was meant "
            f"for 0-255 pixels, use eps={eps:g}/255.",
        )
    elif x.ndim > 2 and 200 <= width.max() <= 256 and eps < (0.5 if threat.norm == np.inf else 5):
        yield Caveat(
            Doubt.EPS_SCALE,
            f"{eps:g} is tiny for pixels from 0 to 255, and makes any model look robust. If it was meant "
            f"for pixels from 0 to 1, use eps={255 * eps:g}.",
        )


def _about_the_attacks(standings: Standings) -> Iterator[Caveat]:
    n = len(standings.standing)
    if flat := _flat_survivors(standings):
        yield Caveat(
            Doubt.ZERO_GRADIENTS,
            f"the gradient vanishes on {flat} surviving points, so only estimates of it tested them. "
            f"{_ADAPTIVE} Give the rounding or thresholding step a straight-through gradient, or pass surrogate= with "
            "a copy that lacks it.",
        )
    by_queries = standings.broken_by_kind[StageKind.BLACK_BOX]
    if by_queries > max(1, 0.002 * n):
        yield Caveat(
            Doubt.BLACK_BOX_WINS,
            f"a search without gradients broke {by_queries} points that the gradient "
            f"attacks missed, a sign of gradient masking. {_ADAPTIVE} Add a longer Square attack, or one made for this "
            "defence, with attacks=.",
        )
    late = standings.broken_by_kind[StageKind.LAST_GRADIENT]
    if late > max(1, 0.01 * n):
        yield Caveat(
            Doubt.NOT_CONVERGED,
            f"the last gradient attack still broke {late} points that the earlier ones missed, so more "
            f"steps or restarts would break more. {_ADAPTIVE} Add ATRMAttack(..., num_random_init=10) with attacks=.",
        )


def _flat_survivors(standings: Standings) -> int:
    """Survivors with no gradient at the clean point or at a random one beside it."""
    run, rows, count = standings.run, standings.open_rows(), 0
    with seeded(run.options.seed):
        for start in range(0, len(rows), run.options.batch_size):
            points = standings.points(rows[start : start + run.options.batch_size])
            pairs = Pairs(run.model, points)
            for descent in (_TRUE_STEP, _TRUE_STEP._replace(start=Start.RANDOM)):
                flat = (~pairs.sloped & points.threat.movable).nonzero()[:, 0]
                descent(run.model, pairs, flat, pairs.clean_gaps.argmin(1)[flat])
            count += int((~pairs.sloped & points.threat.movable).sum())
    return count


def _about_an_unbounded_attack(standings: Standings) -> Iterator[Caveat]:
    run, rows = standings.run, np.flatnonzero(standings.standing & ~standings.failed)[:_UNBOUNDED_POINTS]
    if not len(rows) or not standings.threat.radius.any() or standings.settled.any():
        return
    # Enough to turn any input into any other.
    everywhere = ThreatModel(np.inf, _width(standings).expand(run.x.shape[1:])[None], standings.threat.box)
    with seeded(run.options.seed):
        search = MarginSearch(run.model, replace(standings.points(rows), threat=everywhere))
        search.run(_UNBOUNDED_ROUNDS, first_look=_TRUE_STEP)
    if survivors := ranks.from_first(int(search.pairs.standing().sum())):
        yield Caveat(
            Doubt.UNBOUNDED_FAILS,
            f"with no limit on eps, the gradient attack left {survivors} of {len(rows)} "
            f"points standing, where a sound model loses all. Its gradients mislead. {_ADAPTIVE} Pass surrogate= with "
            "a smooth copy of the model, or add an attack made for it with attacks=.",
        )
