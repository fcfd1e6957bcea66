"""Runs an experiment, and writes its table and plot with the paper's figures beside ours."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from art_geometry.recipes.experiments import EXPERIMENTS, FIGURE_RADII, Experiment, measure
from art_geometry.recipes.runs import Options, Run
from art_geometry.reporting import storage
from art_geometry.reporting.plots import NotebookFigure, tidy
from art_geometry.reporting.tables import Table, interval
from art_geometry.runtime import ranks
from art_geometry.runtime.files import atomic_writer

_TITLES = {"l2": "L2 1.5", "linf": "L-infinity 0.15", "pgd4": "PGD 4/255", "pgd8": "PGD 8/255"}
# The radii at which the isometry paper's text says that its curves cross 50%.
_PAPER_CROSSINGS = {"base": 0.2, "iso": 0.4, "at": 0.325}
_MISSING = "not run"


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
        measure(experiment, run, known if rows is None else rows, seeds)
    present = {"atrm-figure3": _convergence, "iso-figure3": _curves}.get(name, _table)
    table, figure = present(experiment, runs, seeds)
    stem = Path(options.out) / f"{name}-{options.schedule}"
    storage.write_text(f"{stem}.md", f"{experiment.title}\n\n{table.markdown()}\n", overwrite=True)
    if ranks.is_first():
        with atomic_writer(f"{stem}.png") as file:
            file.write(figure._repr_png_())
    return table


def _results(run: Run, key: str, kind: str, seeds: Sequence[int]) -> list[Any]:
    return [result for seed in seeds if (result := run.saved(f"{key}-seed{seed}.{kind}")) is not None]


def _percent(counts: Sequence[Sequence[int]], digits: int = 1) -> str:
    """One seed with its 95% interval, or several as their mean and standard deviation."""
    if not counts:
        return _MISSING
    shares = [100 * successes / total for successes, total in counts]
    if len(counts) > 1:
        mean, deviation = np.mean(shares), np.std(shares, ddof=1)
        return f"{mean:.{digits}f} \N{PLUS-MINUS SIGN} {deviation:.{digits}f} ({len(counts)} seeds)"
    low, high = interval(*counts[0])
    return f"{shares[0]:.{digits}f} ({100 * low:.{digits}f} to {100 * high:.{digits}f})"


def _table(experiment: Experiment, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    run, errors = runs[0], not experiment.measures
    titles = ["Test error"] if errors else ["Clean", *(_TITLES[kind] for kind in experiment.measures)]
    checked = "l2" in experiment.measures and run.options.schedule == "reduced"
    figure, rows = NotebookFigure(2.4 + 2.6 * len(titles), 1.3 + 0.36 * len(run.study.methods)), []
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for position, (key, method) in enumerate(run.study.methods.items()):
        trainings = _results(run, key, "training", seeds)
        attacks = [_results(run, key, kind, seeds) for kind in experiment.measures]
        clean = [(total - right if errors else right, total) for right, total in (t["clean"] for t in trainings)]
        columns = [clean, *([result["robust"] for result in results] for results in attacks)]
        row = [method.title, f"{method.tuned} {trainings[0]['value']:.3g}" if trainings and method.grid else ""]
        row += [_percent(column, 2 if column is clean else 1) for column in columns]
        if checked:
            checks = [
                [sum(r["check"][k] for r in results) for k in ("fast", "standard")] for results in attacks if results
            ]
            row.append(", ".join(f"{fast} / {standard}" for fast, standard in checks))
        row.append(f"{np.mean([t['seconds'] for t in trainings]) / 60:.1f}" if trainings else "")
        rows.append([*row, " / ".join(f"{value:.2f}" for value in method.paper)])
        for index, (axes, column) in enumerate(zip(panels, columns, strict=True)):
            axes.barh(position - 0.2, np.mean([100 * k / n for k, n in column] or [0]), 0.38, color="C0", label="Ours")
            axes.barh(position + 0.2, method.paper[index] if method.paper else 0, 0.38, color="0.7", label="Paper")
    names = [row[0] + f" ({_MISSING})" * (row[2] == _MISSING) for row in rows]
    for axes, title in zip(panels, titles, strict=True):
        axes.set(xlabel=f"{title} (%)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.5, -0.5))
        tidy(axes)
    figure.legend(panels[0].containers[:2], ["Ours", "Paper"], loc="outside upper right", ncols=2, frameon=False)
    header = ["Method", "Chosen", *(f"{title} (%)" for title in titles), *["Survivors, fast / standard"] * checked]
    return Table([*header, "Training minutes", "Paper"], rows), figure


def _curves(experiment: Experiment, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    figure, rows = NotebookFigure(7.4, 4), []
    axes = figure.subplots()
    for index, key in enumerate(experiment.rows or ()):
        title = runs[0].study.methods[key].title
        for kind, attack, style in (("pgd-curve", "PGD-40", "--"), ("fast-curve", "fast protocol", "-")):
            results = _results(runs[0], key, kind, seeds)
            cells = [_percent([result[i] for result in results]) for i in range(len(FIGURE_RADII))]
            rows.append([f"{title}, {attack}", *cells])
            if results:
                shares = np.mean([[100 * k / n for k, n in result] for result in results], 0)
                axes.plot([0, *FIGURE_RADII], [100, *shares], style, color=f"C{index}", label=rows[-1][0])
        axes.plot(_PAPER_CROSSINGS[key], 50, "*", color=f"C{index}", markersize=11, label=f"{title}, paper's 50% point")
    axes.set(xlabel="L-infinity eps", ylabel="Accuracy on correct points (%)", ylim=(0, 101))
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return Table(["Accuracy (%)", *(f"{eps:g}" for eps in FIGURE_RADII)], rows), tidy(axes)


def _convergence(experiment: Experiment, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    figure, rows = NotebookFigure(1 + 3.6 * len(runs), 3.4), []
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        histories = [training["history"] for training in _results(run, "atrm", "training", seeds)]
        paper = run.study.methods["atrm"].paper[0]
        for name, label in (("accuracy", "Training examples"), ("val_accuracy", "Test set")) if histories else ():
            error = 100 - 100 * np.mean([[record[name] for record in history] for history in histories], 0)
            axes.plot(np.arange(1, len(error) + 1), error, marker=".", label=label)
            rows.append(
                [
                    f"{run.study.data}, {label.lower()}",
                    f"{error[0]:.2f}",
                    f"{error[-1]:.2f}",
                    f"{paper:.2f}" * (name != "accuracy"),
                ]
            )
        axes.axhline(paper, color="0.5", linestyle=":", label="Paper's final test error")
        axes.set(title=run.study.data, xlabel="Epoch", ylabel="Error (%)", yscale="log")
        axes.legend(frameon=False)
        tidy(axes)
    return Table(["Error (%)", "First epoch", "Last epoch", "Paper"], rows), figure
