"""Which attacks run on which points. To add a protocol, subclass `Protocol` and list it in `PROTOCOLS`."""

import math
from abc import ABC, abstractmethod
from functools import partial

import numpy as np
from art.attacks import EvasionAttack

from art_geometry.adapter import art_attacks
from art_geometry.adapter.network import Network
from art_geometry.evaluation.effort import BATCHES_PER_SEARCH, Effort, Grading
from art_geometry.evaluation.methods import methods
from art_geometry.evaluation.run import Options
from art_geometry.evaluation.standings import Standings
from art_geometry.search.atrm import ATRMOptions, ATRMSearch
from art_geometry.search.constrained import relaxing, stages_for_constraints
from art_geometry.search.ensemble import full_ensemble, margin_stage
from art_geometry.search.margin import GLANCE, THROUGH
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, Stage, StageKind

_TRANSFER_STEPS = 40
_FAST, _THOROUGH = Effort(), Effort(slack=3, near=0.06, local_patience=30)
_MOST_SLACK = 1000
_THOROUGH_PASSES = 800  # for each survivor of the fast protocol; the standard ensemble takes about 9,000


class Protocol(ABC):
    """Subclasses give the attacks in `search`. What the user adds runs around them."""

    white_box = True

    def check(self, options: Options) -> None:
        """Refuses options that do not go with this protocol."""
        if options.budget is not None:
            raise ValueError(f"protocol={options.protocol!r} has a fixed cost; budget= is for 'fast' and 'thorough'.")

    @abstractmethod
    def search(self, standings: Standings, *, along_curve: bool) -> str:
        """Runs the attacks, and returns their name for the report."""

    def run(self, standings: Standings, *, along_curve: bool = False) -> str:
        run = standings.run
        if run.saved.inherited:
            earlier = np.array([run.saved.inherited.get(row, point) for row, point in enumerate(run.x)])
            standings.attack(standings.given("earlier run", earlier))
        if run.decisions.randomized:
            standings.attack(Stage("own noise", StageKind.GIVEN, lambda model, points: Found(points.x)))
        if not standings.threat.radius.any():
            return "none, since eps is zero"
        if run.surrogate is not None:
            standings.attack(Stage("transfer", StageKind.GIVEN, partial(_transfer, run.surrogate)))
        for stage in stages_for_constraints(standings.threat) * self.white_box:
            standings.attack(stage)
        title = self.search(standings, along_curve=along_curve)
        if run.decisions.postprocessed and self.white_box:
            # The other attacks stop where the logits flip, which need not be where predict does.
            standings.attack(margin_stage("margin (past the boundary)", THROUGH, stop_at_flip=False))
        for number, attack in enumerate(run.options.attacks or (), start=1):
            name = f"{type(attack).__name__} (attack {number})"
            standings.attack(Stage(name, StageKind.GIVEN, partial(_art_attack, attack, run.network)))
        return title


class Standard(Protocol):
    def search(self, standings: Standings, *, along_curve: bool) -> str:
        run = standings.run
        randomized = run.decisions.random_model
        title, stages = full_ensemble(run.model.nb_classes, standings.threat, run.options.seed, randomized=randomized)
        if along_curve and not run.decisions.randomized:
            standings.attack(margin_stage("margin", GLANCE))
            title = f"a margin search, then {title}"
        for stage in stages:
            standings.attack(stage)
        return title


class Fast(Protocol):
    def check(self, options: Options) -> None:
        """It takes every option."""

    def search(self, standings: Standings, *, along_curve: bool) -> str:
        _graded_search(standings)
        return "fast (graded search)"


class Thorough(Fast):
    def search(self, standings: Standings, *, along_curve: bool) -> str:
        grading = _graded_search(standings)
        if standings.run.options.budget is None:
            grading.run(_THOROUGH, standings.passes() + _THOROUGH_PASSES * len(standings.open_rows()))
        return f"thorough (graded search, then {Standard().search(standings, along_curve=False)})"


class Transfer(Protocol):
    white_box = False

    def check(self, options: Options) -> None:
        super().check(options)
        if options.surrogate is None:
            raise ValueError("protocol='transfer' needs surrogate=.")

    def search(self, standings: Standings, *, along_curve: bool) -> str:
        return "transfer from a surrogate only"


PROTOCOLS: dict[str, Protocol] = {
    "thorough": Thorough(),
    "standard": Standard(),
    "fast": Fast(),
    "transfer": Transfer(),
}


def _graded_search(standings: Standings) -> Grading:
    run, effort = standings.run, _FAST
    most_passes = math.inf if run.options.budget is None else run.options.budget * len(run.x)
    standings.attack(margin_stage("first look", ()), batch_size=BATCHES_PER_SEARCH * run.options.batch_size)
    grading = Grading(standings, methods(run.model, standings.threat, run.options.seed))
    grading.run(effort, most_passes)
    while run.options.budget is not None and effort.slack < _MOST_SLACK:  # the user has asked for more
        effort = _THOROUGH._replace(slack=2 * effort.slack, near=2 * effort.near)
        grading.run(effort, most_passes)
    return grading


def _transfer(surrogate: SearchModel, _: SearchModel, points: Points) -> Found:
    """PGD on the surrogate, which goes on past its boundary."""
    options = ATRMOptions(max_iter=_TRANSFER_STEPS, metric="euclidean")
    return Found(relaxing(lambda model, points: ATRMSearch(model, options, points).run())(surrogate, points).x_adv)


def _art_attack(attack: EvasionAttack, network: Network, _: SearchModel, points: Points) -> Found:
    mask = None if points.threat.radius.all() else points.threat.radius > 0
    return Found(art_attacks.generate(attack, network, points.x, points.labels, mask))
