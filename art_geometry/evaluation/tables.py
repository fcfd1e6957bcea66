"""What a report says about a table: the threat model by column, and each row's smallest change."""

from typing import Any

import numpy as np

from art_geometry.evaluation.run import Run
from art_geometry.evaluation.standings import Standings
from art_geometry.geometry import ThreatModel
from art_geometry.geometry.constrained import ConstrainedThreat
from art_geometry.runtime.randomness import seeded
from art_geometry.search.model import SearchModel
from art_geometry.search.smallest import SmallestChange
from art_geometry.search.stages import Found, Points, Stage, StageKind, attempt


def is_table(run: Run) -> bool:
    """Rows with neither names nor rules may as well be flattened images."""
    rules = run.schema.constraints
    on_columns = rules is not None and any((rules.increasing, rules.decreasing, rules.integer, rules.one_hot))
    return run.schema.names is not None or on_columns


def threat_record(run: Run, threat: ThreatModel) -> dict[str, Any]:
    """The whole threat model as plain data. Columns go by position."""
    record: dict[str, Any] = {
        "radius": threat.radius.cpu().numpy(),
        "box": threat.box and [np.atleast_1d(bound.cpu().numpy()) for bound in threat.box],
        "grid": run.schema.constraints and run.schema.constraints.grid,
    }
    if is_table(run):
        record["columns"] = list(run.schema.names or (f"column {at}" for at in range(run.x.shape[1])))
    if is_table(run) and isinstance(threat, ConstrainedThreat):
        rules = threat.rules
        flags = {"increasing": ~rules.falls, "decreasing": ~rules.rises, "integer": (rules.step == 1) & ~rules.grouped}
        record |= {name: chosen.nonzero()[:, 0].tolist() for name, chosen in flags.items()}
        record["one_hot"] = [group.tolist() for group in rules.groups]
    return record


def shrink_examples(standings: Standings, broken: np.ndarray) -> list[list[Any]]:
    """Replaces the examples of the `broken` rows by smaller ones, and lists [row, column, before, after] for each."""
    run, x_adv = standings.run, standings.x_adv

    def search(model: SearchModel, points: Points) -> Found:
        return Found(SmallestChange(model, points, run.network.tensor(x_adv[points.rows])).run())

    stage, size = Stage("smallest change", StageKind.GIVEN, search), run.options.batch_size
    with seeded(run.options.seed):
        for rows in (broken[start : start + size] for start in range(0, len(broken), size)):
            result = attempt(stage, run.model.precise, standings.points(rows), run.decisions.verdicts)
            x_adv[rows[result.broken]] = result.examples[result.broken]

    before, after = np.asarray(run.x[broken], x_adv.dtype), x_adv[broken]
    return [
        [int(broken[row]), int(column), shortest(before[row, column]), shortest(after[row, column])]
        for row, column in zip(*np.nonzero(before != after), strict=True)
    ]


def shortest(value: Any) -> float:
    """The shortest decimal that stands for a float32, without the tail that widening it would show."""
    return float(str(value))
