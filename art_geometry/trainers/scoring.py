"""What is measured after each epoch, and under which threat model."""

from typing import Any

import numpy as np

from art_geometry.adapter.network import Network
from art_geometry.adapter.schema import Schema
from art_geometry.adapter.threats import threat_model
from art_geometry.geometry import ThreatModel
from art_geometry.trainers.alarms import Alarms
from art_geometry.trainers.batches import Source
from art_geometry.trainers.monitor import CleanResult, Monitor
from art_geometry.trainers.objective import Objective
from art_geometry.trainers.options import Record
from art_geometry.trainers.spread import EPS_PER_RADIUS, natural_radii
from art_geometry.trainers.validation import Validation


def standing(record: Record) -> tuple[float, ...]:
    """What ranks epochs: robust and then clean validation accuracy. Without validation data it is empty."""
    if "val_accuracy" not in record:
        return ()
    return record.get("val_robust_accuracy", record["val_accuracy"]), record["val_accuracy"]


class Scoring:
    """A method with no threat model of its own is measured under one from the data, but not judged by it."""

    _clean: CleanResult

    def __init__(self, objective: Objective, source: Source, mask: Any) -> None:
        trainee, network, data = objective.trainee, objective.network, objective.trainee.options.validation_data
        threat = _chosen_threat(objective, source, mask)
        self._monitor = Monitor(trainee, source, threat or _natural_threat(network, source, mask))
        self._validation = None
        if data is not None:
            _require_same_columns(data, source)
            self._validation = Validation(network, lambda: trainee.for_search.precise, data, threat)

        searched = {} if threat is None else {"robust_accuracy": len(self._monitor.searched_rows)}
        if threat is not None and self._validation is not None:
            searched["val_robust_accuracy"] = self._validation.searched_points
        self._alarms = Alarms(searched, source.steps)

    def scores(self) -> Record:
        self._clean = self._monitor.clean()
        scores = {"clean_accuracy": self._clean.accuracy, "robust_accuracy": self._monitor.robust_accuracy()}
        return scores if self._validation is None else scores | self._validation()

    def report(self, history: list[Record]) -> None:
        """Warns of whatever the latest scores show."""
        self._alarms.after_epoch(history, self._clean)

    def report_final(self, history: list[Record]) -> None:
        """Warns of whatever is wrong with the model as it is now, which is that of the last record in `history`."""
        self._alarms.at_end(history, self._monitor.clean())


def _chosen_threat(objective: Objective, source: Source, mask: Any) -> ThreatModel | None:
    options, own = objective.trainee.options, objective.threat
    if options.validation_eps is None:
        return own
    own_norm = np.inf if own is None else own.norm
    norm = own_norm if options.validation_norm is None else options.validation_norm
    return threat_model(objective.network, source.shape, norm, options.validation_eps, mask, source.schema)


def _natural_threat(network: Network, source: Source, mask: Any) -> ThreatModel:
    return threat_model(network, source.shape, 2, EPS_PER_RADIUS * natural_radii(network, source), mask, source.schema)


def _require_same_columns(data: Any, source: Source) -> None:
    names = Schema.of(data[0]).names if isinstance(data, tuple | list) and data else None
    if names and source.schema.names and names != source.schema.names:
        raise ValueError("validation_data's x must have the columns of x, in the same order.")
