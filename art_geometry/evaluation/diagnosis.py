"""Reasons to doubt a figure, each with the next step. A warning starts with its title and a colon."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from art_geometry.attacks.ensemble import BLACK_BOX
from art_geometry.attacks.margin_search import MarginSearch, Round
from art_geometry.evaluation.judge import DRAWS
from art_geometry.evaluation.ledger import Ledger
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.modes import seeded

_UNBOUNDED_POINTS = 8
# No random start: with no limit, noise alone would flip any model.
_UNBOUNDED_ROUNDS = (Round(3, 12, stride=0.5), Round(9, 40, stride=0.1), Round(9, 12))
_LATE_STAGES = ("FAB-T", "margin (long)", "audit: APGD-CE")
_ADAPTIVE = "The true robust accuracy may be lower."


def diagnose(ledger: Ledger, protocol: str, *, try_unbounded: bool = True) -> list[str]:
    found = [*_about_the_model(ledger), *_about_eps(ledger)]
    if protocol == "transfer":
        return [
            "Transfer only: the attacker never saw this model's weights, so the figure is far above its robustness to "
            "one who does. Use protocol='standard' or 'fast' for that.",
            *found,
        ]
    return [*found, *_about_the_attacks(ledger), *(_about_an_unbounded_attack(ledger) if try_unbounded else ())]


def eps_share(ledger: Ledger) -> float | None:
    """The largest eps over the input's range: `clip_values`, or else the range of the data."""
    radius, width = ledger.threat.radius.amax(0), _width(ledger)
    shares = (radius / width)[(width > 0).expand_as(radius / width)]
    return float(shares.max()) if len(shares) else None


def _width(ledger: Ledger) -> torch.Tensor:
    box, x = ledger.threat.box, ledger.setting.x
    observed = ledger.setting.network.tensor(np.array(float(x.max()) - float(x.min())))
    return observed if box is None else torch.where((box[1] - box[0]).isfinite(), box[1] - box[0], observed)


def _about_the_model(ledger: Ledger) -> Iterator[str]:
    setting = ledger.setting
    if len(np.unique(setting.predicted)) == 1 < len(np.unique(setting.labels)) and setting.predicted[0] >= 0:
        yield (
            f"Constant predictor: the model gives class {setting.predicted[0]} to every point, so its robust accuracy "
            "is only that class's share of the data. Check that the weights were loaded and that training converged."
        )
    if setting.judge.randomized:
        yield (
            f"Randomized model: predict varies between calls, so each verdict rests on {DRAWS} draws, and a point is "
            "robust only if nine in ten are right. If this is not intended, look for dropout or noise that stays on "
            "in eval mode."
        )
    undecided = np.count_nonzero(ledger.failed & (ledger.standing | (setting.predicted < 0)))
    if undecided:
        yield (
            f"Non-finite values: the outputs or gradients were NaN or infinite on {undecided} points, which do not "
            "count as robust. Look for a log, root or division at zero in the model or its preprocessing."
        )


def _about_eps(ledger: Ledger) -> Iterator[str]:
    threat, x = ledger.threat, ledger.setting.x
    eps, width, share = float(threat.radius.max()), _width(ledger), eps_share(ledger)
    if share is None or width.min() != width.max() or eps == 0:
        return
    if share >= 0.5 * x[0].size ** (1 / threat.norm):
        yield (
            f"Scale of eps: {eps:g} reaches across the whole input range of {float(width.max()):g}. If it was meant "
            f"for 0-255 pixels, use eps={eps:g}/255."
        )
    elif x.ndim > 2 and 200 <= width.max() <= 256 and eps < (0.5 if threat.norm == np.inf else 5):
        yield (
            f"Scale of eps: {eps:g} is tiny for pixels from 0 to 255, and makes any model look robust. If it was meant "
            f"for pixels from 0 to 1, use eps={255 * eps:g}."
        )


def _about_the_attacks(ledger: Ledger) -> Iterator[str]:
    n = len(ledger.standing)
    if flat := _flat_survivors(ledger):
        yield (
            f"Zero gradients: the gradient vanishes on {flat} surviving points, so only black-box attacks tested them. "
            f"{_ADAPTIVE} Give the rounding or thresholding step a straight-through gradient, or pass surrogate= with "
            "a copy that lacks it."
        )
    by_queries = np.count_nonzero(np.isin(ledger.broken_by, BLACK_BOX))
    if by_queries > max(1, 0.002 * n):
        yield (
            f"Black-box beats white-box: a search without gradients broke {by_queries} points that the gradient "
            f"attacks missed, a sign of gradient masking. {_ADAPTIVE} Add a longer Square attack, or one made for this "
            "defence, with attacks=."
        )
    late = np.count_nonzero(np.isin(ledger.broken_by, _LATE_STAGES))
    if late > max(1, 0.01 * n):
        yield (
            f"Not converged: the last gradient attack still broke {late} points that the earlier ones missed, so more "
            f"steps or restarts would break more. {_ADAPTIVE} Add ATRMAttack(..., num_random_init=10) with attacks=."
        )


def _flat_survivors(ledger: Ledger) -> int:
    """Survivors with no gradient at the clean point or at a random one beside it."""
    setting, survivors = ledger.setting, np.flatnonzero(ledger.standing)
    if "margin" in ledger.stages or not ledger.threat.radius.any():
        return int(np.count_nonzero(ledger.flat & ledger.standing))
    network, count = setting.network, 0
    with seeded(setting.seed):
        for start in range(0, len(survivors), setting.batch_size):
            points = survivors[start : start + setting.batch_size]
            threat = ledger.threat[network.labels(points)]
            search = MarginSearch(
                network, network.tensor(setting.x[points]), network.labels(setting.labels[points]), threat
            )
            search.run([Round(1, 1), Round(1, 1, start="random")])
            count += int((search.flat & threat.radius.flatten(1).any(1)).sum())
    return count


def _about_an_unbounded_attack(ledger: Ledger) -> Iterator[str]:
    setting, points = ledger.setting, np.flatnonzero(ledger.standing & ~ledger.failed)[:_UNBOUNDED_POINTS]
    if not len(points) or not ledger.threat.radius.any():
        return
    network = setting.network
    x, labels = network.tensor(setting.x[points]), network.labels(setting.labels[points])
    # Enough to turn any input into any other.
    everywhere = ThreatModel(np.inf, _width(ledger).expand(x.shape[1:])[None], ledger.threat.box)
    with seeded(setting.seed):
        search = MarginSearch(network, x, labels, everywhere)
        search.run(_UNBOUNDED_ROUNDS)
    if survivors := ranks.from_first(int((search.margin > 0).sum())):
        yield (
            f"Unbounded attack fails: with no limit on eps, the gradient attack left {survivors} of {len(points)} "
            f"points standing, where a sound model loses all. Its gradients mislead. {_ADAPTIVE} Pass surrogate= with "
            "a smooth copy of the model, or add an attack made for it with attacks=."
        )
