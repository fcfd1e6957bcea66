"""The papers' tables and figures at the small schedule. Finished work is kept, so it can be stopped and run again.

python -m benchmarks.papers [experiment ...]
"""

import sys
from pathlib import Path

import torch

from art_geometry.recipes.experiments import EXPERIMENTS, measure
from art_geometry.recipes.presentation import present
from art_geometry.recipes.runs import Options, Run
from benchmarks.common import CACHE, DATA, DEVICE, store

NAMES = ("iso-table1", "iso-figure3", "iso-table2", "atrm-table1", "atrm-table2", "atrm-figure3")
FIGURES = Path(__file__).resolve().parents[1] / "docs" / "figures"


def run_of(study):
    file = str(DATA / f"{study.data}.npz")
    return Run(study, Options(str(CACHE / "papers"), "small", file, device=DEVICE, verbose=False))


def reproduce(name):
    experiment = EXPERIMENTS[name]
    runs = [run_of(study) for study in experiment.studies if study.data != "svhn"]
    for run in runs:
        measure(experiment, run, experiment.usual_rows, [0])
    table, figure = present(name, runs, [0])
    tunings = {key: runs[0].saved(f"{key}.tuning") for key in experiment.usual_rows if experiment.rows is None}
    store("papers", name, {"header": table.header, "rows": table.rows, "tuning": tunings})
    if "figure" in name:
        figure.savefig(FIGURES / f"{name}.png", dpi=130)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or NAMES:
        reproduce(name)
