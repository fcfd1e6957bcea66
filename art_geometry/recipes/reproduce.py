"""Runs an experiment, and writes its table and plot."""

from collections.abc import Sequence
from pathlib import Path

from art_geometry.recipes.experiments import EXPERIMENTS, measure
from art_geometry.recipes.presentation import present
from art_geometry.recipes.runs import Options, Run
from art_geometry.reporting import storage
from art_geometry.reporting.tables import Table
from art_geometry.runtime import ranks
from art_geometry.runtime.files import atomic_writer


def reproduce(
    name: str, options: Options, rows: Sequence[str] | None, seeds: Sequence[int], data_set: str | None = None
) -> Table:
    """Writes `<name>-<schedule>.md` and `.png` under `options.out`, from all the results there for these seeds."""
    experiment = EXPERIMENTS[name]
    chosen = [study for study in experiment.studies if data_set in (None, study.data)]
    if not chosen or (options.data and len(chosen) > 1):
        raise ValueError(f"{name} uses {', '.join(s.data for s in experiment.studies)}; name one with --data-set.")
    known = list(experiment.rows or chosen[0].methods)
    if unknown := set(rows or ()) - set(known):
        raise ValueError(f"{name} has no row {min(unknown)!r}; its rows are {', '.join(known)}.")
    runs = [Run(study, options) for study in chosen]
    for run in runs:
        measure(experiment, run, experiment.usual_rows if rows is None else rows, seeds)
    table, figure = present(name, runs, seeds)
    stem = Path(options.out) / f"{name}-{options.schedule}"
    storage.write_text(f"{stem}.md", f"{experiment.title}\n\n{table.markdown()}\n", overwrite=True)
    if ranks.is_first():
        with atomic_writer(f"{stem}.png") as file:
            file.write(figure._repr_png_())
    return table
