"""Each point's standing at one radius, and the one place where an attack's claim is checked."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from art_geometry.adapter.network import Network
from art_geometry.attacks.ensemble import Stage
from art_geometry.evaluation.journal import Entry, Journal
from art_geometry.evaluation.judge import Judge
from art_geometry.geometry import ThreatModel
from art_geometry.runtime import ranks
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.modes import seeded


@dataclass(frozen=True)
class Setting:
    """What stays the same across the radii of one call. `predicted` holds the clean predictions."""

    network: Network
    judge: Judge
    journal: Journal
    x: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    batch_size: int
    seed: int
    verbose: bool


class Ledger:
    """Runs stages on the points still standing, and keeps the worst case of each.

    Attributes:
        standing: Correctly classified, and not yet broken.
        settled: Known to be robust, from a larger radius.
        x_adv: Each broken point's example, and each other point's closest call.
        margin: The smallest share of its clean margin to which any search has brought each point.
        attacking: The points of the batch that a stage is working on.
        stages: For each stage by name: points attacked and broken, passes and seconds.
    """

    def __init__(self, setting: Setting, threat: ThreatModel, settled: np.ndarray | None = None) -> None:
        self.setting, self.threat, n = setting, threat, len(setting.x)
        self.standing = setting.predicted == setting.labels
        self.settled = np.zeros(n, bool) if settled is None else settled
        self.x_adv = np.array(setting.x, setting.network.numpy_dtype, order="C")
        self.broken_by, self.margin = np.full(n, "", object), np.ones(n)
        self.failed, self.flat = setting.predicted < 0, np.zeros(n, bool)
        self.attacking = np.empty(0, np.int64)
        self.stages: dict[str, dict[str, Any]] = {}

    def open_points(self) -> np.ndarray:
        return np.flatnonzero(self.standing & ~self.settled)

    def nearest_first(self) -> np.ndarray:
        """The open points, by the share of their margin that is left."""
        points = self.open_points()
        return points[np.argsort(self.margin[points], kind="stable")]

    def run(self, stage: Stage, points: np.ndarray | None = None, *, batch_size: int | None = None) -> np.ndarray:
        """Attacks `points` (by default all open ones) and returns those that fell."""
        setting = self.setting
        points = self.open_points() if points is None else points[self.standing[points]]
        remaining = points
        for entry in setting.journal.begin_stage():
            self._enter(stage.name, entry)
            remaining = remaining[~np.isin(remaining, entry["points"])]
        if setting.journal.is_past_stage():
            remaining = remaining[:0]
        size = (batch_size or setting.batch_size) * ranks.count()
        quiet = not (setting.verbose and ranks.is_first() and len(remaining))
        with tqdm(total=len(remaining), desc=stage.name, unit="point", disable=quiet, leave=False) as progress:
            for start in range(0, len(remaining), size):
                batch = remaining[start : start + size]
                mine = batch[ranks.shard()]
                entries = list(in_chunks(lambda part, mine=mine: self._attack(stage, mine[part]), len(mine), size))  # type: ignore[misc]
                for entry in (entry for of_rank in ranks.gather(entries) for entry in of_rank):
                    self._enter(stage.name, entry)
                    setting.journal.add(entry)
                progress.update(len(batch))
        return points[~self.standing[points]]

    def _attack(self, stage: Stage, points: np.ndarray) -> Entry:
        network, start = self.setting.network, time.perf_counter()
        before = dict(network.passes)
        with seeded(hash((self.setting.seed, len(self.stages), int(points[0]))) % 2**32):
            entry = self._checked(stage, points)
            if network.mixed_precision:
                self._repeat_in_full_precision(stage, entry)
        entry["kept"] = entry["broken"] | (entry["margin"] < self.margin[points])
        entry["examples"] = entry["examples"][entry["kept"]]
        passes = [network.passes[kind] - before[kind] for kind in ("forward", "gradient")]
        return entry | {"cost": np.array([*passes, (time.perf_counter() - start) / ranks.count()])}

    def _repeat_in_full_precision(self, stage: Stage, entry: Entry) -> None:
        """A search stops at a flip that bfloat16 shows. Where `predict` denies it, the point was barely attacked."""
        network = self.setting.network
        with torch.no_grad():
            flipped = network(network.tensor(entry["examples"])).argmax(1).cpu().numpy()
        doubtful = ~entry["broken"] & (entry["failed"] | (flipped != self.setting.labels[entry["points"]]))
        if doubtful.any():
            with network.full_precision():
                for key, values in self._checked(stage, entry["points"][doubtful]).items():
                    entry[key][doubtful] = values

    def _checked(self, stage: Stage, points: np.ndarray) -> Entry:
        network, labels = self.setting.network, self.setting.labels[points]
        x, threat = network.tensor(self.setting.x[points]), self.threat[network.labels(points)]
        self.attacking = points
        found = stage.search(x, network.labels(labels), threat)
        finite = found.x_adv.isfinite().flatten(1).all(1)
        examples = found.x_adv.detach().clone()
        examples[~finite] = x[~finite]
        outside = ~threat.contains(x, examples)
        examples[outside] = threat.project(x, examples)[outside]
        valid = (finite & threat.contains(x, examples)).cpu().numpy()
        wrong, undefined = self.setting.judge.verdicts(examples.cpu().numpy(), labels)

        def reported(values: torch.Tensor | None, default: Any) -> np.ndarray:
            return np.full(len(points), default) if values is None else values.cpu().numpy().astype(type(default))

        return {
            "points": points,
            "broken": wrong & valid,
            "examples": examples.cpu().numpy(),
            "failed": reported(found.failed, False) | undefined | ~valid,
            "flat": reported(found.flat, False),
            "margin": reported(found.margin, np.nan),
        }

    def _enter(self, name: str, entry: Entry) -> None:
        points, fallen = entry["points"], entry["points"][entry["broken"]]
        self.standing[fallen], self.broken_by[fallen] = False, name
        self.x_adv[points[entry["kept"]]] = entry["examples"]
        self.failed[points] |= entry["failed"]
        self.flat[points] |= entry["flat"]
        self.margin[points] = np.fmin(self.margin[points], entry["margin"])
        forward, gradient, seconds = entry["cost"].tolist()
        counts = {"attacked": len(points), "broken": len(fallen), "forward_passes": int(forward)}
        counts |= {"gradient_passes": int(gradient), "seconds": seconds}
        totals = self.stages.setdefault(name, dict.fromkeys(counts, 0))
        for key, value in counts.items():
            totals[key] += value
