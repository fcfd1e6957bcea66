"""An experiment's saved results as a table and a plot, with the paper's figures beside ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from art_geometry.recipes.experiments import EXPERIMENTS, FIGURE_RADII, Experiment, is_checked
from art_geometry.recipes.runs import Run
from art_geometry.recipes.tuning import won_at_edge
from art_geometry.reporting.plots import NotebookFigure, tidy
from art_geometry.reporting.tables import Table, interval

_TITLES = {
    "l2": "L2 1.5",
    "linf": "L-infinity 0.15",
    "pgd4": "Transfer 4/255",
    "pgd8": "Transfer 8/255",
    "linf4": "White-box 4/255",
    "linf8": "White-box 8/255",
}
_DATA_TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10", "svhn": "SVHN"}
# The radii at which the isometry paper's text says that its curves cross 50%.
_PAPER_CROSSINGS = {"base": 0.2, "iso": 0.4, "at": 0.325}
_MISSING = "not run"


def present(name: str, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    layout = {"atrm-figure3": _convergence, "iso-figure3": _curves}.get(name, _table)
    return layout(EXPERIMENTS[name], runs, seeds)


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


def _chosen(run: Run, key: str) -> str:
    if (tuning := run.saved(f"{key}.tuning")) is None:
        return ""
    return f"{run.study.methods[key].tuned} {tuning['chosen']:.3g}" + " (the grid's edge)" * won_at_edge(tuning)


def _table(experiment: Experiment, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    run, errors = runs[0], not experiment.measures
    titles = ["Test error"] if errors else ["Clean", *(_TITLES[kind] for kind in experiment.measures)]
    keys = [
        key for key, method in run.study.methods.items() if not method.extra or _results(run, key, "training", seeds)
    ]
    figure, rows = NotebookFigure(min(10, 4 + 1.8 * len(titles)), 1.3 + 0.36 * len(keys)), []
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for position, key in enumerate(keys):
        method, trainings = run.study.methods[key], _results(run, key, "training", seeds)
        attacks = [_results(run, key, kind, seeds) for kind in experiment.measures]
        clean = [(total - right if errors else right, total) for right, total in (t["clean"] for t in trainings)]
        columns = [clean, *([result["robust"] for result in results] for results in attacks)]
        row = [method.title, _chosen(run, key), *(_percent(column, 2 if column is clean else 1) for column in columns)]
        if is_checked(run):
            checks = [
                [sum(r["check"][k] for r in results) for k in ("fast", "standard")] for results in attacks if results
            ]
            row.append(", ".join(f"{fast} / {standard}" for fast, standard in checks))
        row.append(f"{np.mean([t['seconds'] for t in trainings]) / 60:.1f}" if trainings else "")
        rows.append([*row, " / ".join(f"{value:.2f}" for value in method.paper)])
        for axes, column in zip(panels, columns, strict=True):
            axes.barh(position - 0.2, np.mean([100 * k / n for k, n in column] or [0]), 0.38, color="C0")
        for axes, value in zip(panels, method.paper, strict=False):
            axes.barh(position + 0.2, value, 0.38, color="0.7")
    names = [row[0] + f" ({_MISSING})" * (row[2] == _MISSING) for row in rows]
    for axes, title in zip(panels, titles, strict=True):
        axes.set(xlabel=f"{title} (%)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlim(0, None if errors else 100)
        tidy(axes)
    figure.legend(panels[0].containers[:2], ["Ours", "Paper"], loc="outside upper right", ncols=2, frameon=False)
    header = ["Method", "Chosen", *(f"{title} (%)" for title in titles)]
    return Table(
        [*header, *["Survivors, fast / standard"] * is_checked(run), "Training minutes", "Paper"], rows
    ), figure


def _curves(experiment: Experiment, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    figure, rows = NotebookFigure(8.4, 4), []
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
        if crossing := _PAPER_CROSSINGS.get(key):
            axes.plot(crossing, 50, "*", color=f"C{index}", markersize=11, label=f"{title}, paper's 50% point")
    axes.set(xlabel="L-infinity eps", ylabel="Accuracy on correct points (%)", ylim=(0, 101))
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return Table(["Accuracy (%)", *(f"{eps:g}" for eps in FIGURE_RADII)], rows), tidy(axes)


def _convergence(experiment: Experiment, runs: list[Run], seeds: Sequence[int]) -> tuple[Table, NotebookFigure]:
    figure, rows = NotebookFigure(2.6 + 3.2 * len(runs), 3.4), []
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, run in zip(panels, runs, strict=True):
        data = _DATA_TITLES[run.study.data]
        for index, key in enumerate(experiment.rows or ()):
            method, histories = run.study.methods[key], [t["history"] for t in _results(run, key, "training", seeds)]
            for name, part, style in (("accuracy", "training", "--"), ("val_accuracy", "test", "-")) * bool(histories):
                error = 100 - 100 * np.mean([[record[name] for record in history] for history in histories], 0)
                label = f"{method.title}: {part}"
                axes.plot(np.arange(1, len(error) + 1), error, style, marker=".", color=f"C{index}", label=label)
                paper = [f"{value:.2f}" for value in method.paper if part == "test"]
                rows.append([f"{data}, {label}", f"{error[0]:.2f}", f"{error[-1]:.2f}", "".join(paper)])
        axes.axhline(run.study.methods["atrm"].paper[0], color="0.5", linestyle=":", label="Paper's final test error")
        axes.set(title=data, xlabel="Epoch", ylabel="Error (%)", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        tidy(axes)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8)
    return Table(["Error (%)", "First epoch", "Last epoch", "Paper"], rows), figure
