"""Which attacks run on which points. To add a protocol, subclass `Protocol` and list it in `PROTOCOLS`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np
from art.attacks import EvasionAttack

from art_geometry.adapter import art_attacks
from art_geometry.adapter.network import Network
from art_geometry.adapter.threats import parse_norm
from art_geometry.evaluation.audit import Audit, audit
from art_geometry.evaluation.run import Options
from art_geometry.evaluation.standings import Standings
from art_geometry.search.atrm import ATRMOptions, ATRMSearch
from art_geometry.search.constrained import relaxing, stages_for_constraints
from art_geometry.search.ensemble import full_ensemble, margin_stage
from art_geometry.search.margin import GLANCE, SHORT, MarginSearch
from art_geometry.search.model import SearchModel
from art_geometry.search.stages import Found, Points, Stage, StageKind

_TRANSFER_STEPS = 40
_SHARE_OF_SURVIVORS, _SHARE_OF_POINTS = 0.4, 0.05  # the larger number gets restarts
_SURPRISING_MARGIN = 0.1


class Findings(NamedTuple):
    """`title` names the attacks in a report."""

    title: str
    audit: Audit | None = None


class Protocol(ABC):
    """Subclasses give the attacks in `search`. What the user adds runs around them."""

    white_box = True

    def check(self, options: Options) -> None:  # noqa: B027
        """Refuses options that do not go with this protocol."""

    @abstractmethod
    def search(self, standings: Standings, *, along_curve: bool) -> Findings: ...

    def run(self, standings: Standings, *, along_curve: bool = False) -> Findings:
        run = standings.run
        if run.decisions.randomized:
            standings.attack(Stage("own noise", StageKind.GIVEN, lambda model, points: Found(points.x)))
        if not standings.threat.radius.any():
            return Findings("none, since eps is zero")
        if run.surrogate is not None:
            standings.attack(Stage("transfer", StageKind.GIVEN, partial(_transfer, run.surrogate)))
        for stage in stages_for_constraints(standings.threat) * self.white_box:
            standings.attack(stage)
        findings = self.search(standings, along_curve=along_curve)
        if run.decisions.postprocessed and self.white_box:
            # The other attacks stop where the logits flip, which need not be where predict does.
            standings.attack(margin_stage("margin (past the boundary)", SHORT, stop_at_flip=False))
        for number, attack in enumerate(run.options.attacks or (), start=1):
            name = f"{type(attack).__name__} (attack {number})"
            standings.attack(Stage(name, StageKind.GIVEN, partial(_art_attack, attack, run.network)))
        return findings


class Standard(Protocol):
    def search(self, standings: Standings, *, along_curve: bool) -> Findings:
        run = standings.run
        randomized = run.decisions.random_model
        title, stages = full_ensemble(run.model.nb_classes, standings.threat, run.options.seed, randomized=randomized)
        if along_curve and not run.decisions.randomized:
            standings.attack(margin_stage("margin", GLANCE))
            title = f"a margin search, then {title}"
        for stage in stages:
            standings.attack(stage)
        return Findings(title)


class Fast(Protocol):
    def check(self, options: Options) -> None:
        if parse_norm(options.norm) not in (2, np.inf):
            raise ValueError(f"protocol='fast' takes norm 2 or np.inf; use protocol='standard' for {options.norm}.")

    def search(self, standings: Standings, *, along_curve: bool) -> Findings:
        if standings.run.decisions.randomized:
            return Standard().search(standings, along_curve=along_curve)
        return Findings("fast (margin search with an audit)", audit(standings, _search_by_gradients(standings)))


class Transfer(Protocol):
    white_box = False

    def check(self, options: Options) -> None:
        if options.surrogate is None:
            raise ValueError("protocol='transfer' needs surrogate=.")

    def search(self, standings: Standings, *, along_curve: bool) -> Findings:
        return Findings("transfer from a surrogate only")


PROTOCOLS: dict[str, Protocol] = {"standard": Standard(), "fast": Fast(), "transfer": Transfer()}


def _search_by_gradients(standings: Standings) -> int:
    """Returns how many points fell to a restart although they seemed far from it."""
    size = 4 * standings.run.options.batch_size
    standings.attack(margin_stage("margin", SHORT), batch_size=size)
    ranked, before = standings.nearest_first(), standings.margin.copy()

    def restart(model: SearchModel, points: Points) -> Found:
        return MarginSearch(model, points).restart_until_settled(standings.run.network.tensor(before[points.rows]))

    restarts = Stage("margin (long)", StageKind.LAST_GRADIENT, restart)
    count = math.ceil(max(_SHARE_OF_SURVIVORS * len(ranked), _SHARE_OF_POINTS * (~standings.settled).sum()))
    fallen = standings.attack(restarts, ranked[:count], batch_size=size)
    if np.count_nonzero(before[fallen] > _SURPRISING_MARGIN) > 1:  # nearness is a poor guide on this model
        fallen = np.concatenate([fallen, standings.attack(restarts, batch_size=size)])
    return int(np.count_nonzero(before[fallen] > _SURPRISING_MARGIN))


def _transfer(surrogate: SearchModel, _: SearchModel, points: Points) -> Found:
    """PGD on the surrogate, which goes on past its boundary."""
    options = ATRMOptions(max_iter=_TRANSFER_STEPS, metric="euclidean")
    return Found(relaxing(lambda model, points: ATRMSearch(model, options, points).run())(surrogate, points).x_adv)


def _art_attack(attack: EvasionAttack, network: Network, _: SearchModel, points: Points) -> Found:
    mask = None if points.threat.radius.all() else points.threat.radius > 0
    return Found(art_attacks.generate(attack, network, points.x, points.labels, mask))
