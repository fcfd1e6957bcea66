"""Fills the tables of results.md from benchmarks/results: python -m docs.result_tables"""

import re
from functools import partial
from pathlib import Path

import numpy as np

from art_geometry.reporting.tables import Table
from benchmarks.blind import RECIPES
from benchmarks.certificates import RADII
from benchmarks.common import RESULTS, stored, with_commits
from benchmarks.published import PUBLISHED
from benchmarks.speed_models import MODELS
from benchmarks.timing import ratio
from benchmarks.training import rows as training_rows
from benchmarks.training_tasks import SMALL
from benchmarks.zoo import CASES

PAGE = Path(__file__).parent / "results.md"


def table(header, rows):
    return Table(header, [[str(cell) for cell in row] for row in rows]).markdown()


def commit():
    commits = {row["commit"] for path in RESULTS.glob("*.json") for row in with_commits(path.stem).values()}
    return f"Each raw result names the commit of the library on which it was measured: {', '.join(sorted(commits))}."


def strongest(result):
    """The strongest protocol that has judged a trained model, and its figures."""
    protocol = next(protocol for protocol in ("thorough", "fast") if protocol in result["robust"])
    return protocol, result["robust"][protocol]


def training(*prefixes):
    """Of the rows that differ only in a tuned value, the one with the best sum of clean and robust accuracy."""
    results, groups = stored("training"), {}
    for name, row in training_rows():
        if name.startswith(prefixes) and not row.task.judge_each_epoch:
            groups.setdefault(re.sub(r"(noise|Jacobian) [\d.]+$", r"\1", name), []).append(name)
    rows = []
    for names in groups.values():
        name = max(names, key=lambda name: results[name]["clean"] + sum(strongest(results[name])[1]))
        result, (protocol, robust) = results[name], strongest(results[name])
        figures = " / ".join(f"{value:.1f}" for value in robust)
        rows.append([name, f"{result['clean']:.1f}", figures, protocol * bool(robust), f"{result['seconds']:.0f}"])
    return table(["Task and trainer", "Clean (%)", "Robust (%)", "Protocol", "CPU seconds"], rows)


def small_tasks():
    def accuracies(result):
        return f"{result['clean']:.1f} / {strongest(result)[1][0]:.1f}"

    results = stored("training")
    rows = [[name, *(accuracies(results[f"{name}: {method}"]) for method in ("plain", "isometry"))] for name in SMALL]
    return table(["Task", "Plain: clean / robust (%)", "Partial isometry: clean / robust (%)"], rows)


def long_runs():
    rows = []
    for name in (name for name, row in training_rows() if row.task.judge_each_epoch):
        result = stored("training")[name]
        robust = result["robust"]["fast"]
        figures = result["clean"], robust[-1], max(robust), max(np.maximum.accumulate(robust) - robust)
        rows.append([name, *(f"{value:.1f}" for value in figures), result["attack_steps"][-1]])
    return table(["Run", "Clean (%)", "Robust at the end (%)", "Best (%)", "Largest fall", "Steps at the end"], rows)


def recipe():
    result = stored("training")["MNIST at 0.3, recipe"]
    figures = result["clean"], *(result["robust"][key][0] for key in ("fast", "fast on 500", "standard on 500"))
    header = ["Clean (%)", "Fast, all 10,000 (%)", "Fast, first 500 (%)", "AutoAttack, first 500 (%)", "CPU minutes"]
    return table(header, [[*(f"{value:.2f}" for value in figures), f"{result['seconds'] / 60:.0f}"]])


def gradients(case, result):
    """How far a model's true gradients can be trusted, by what the two evaluations found."""
    if case.model in ("rounding", "hidden"):
        return "none"
    gained = result["standard"]["left"] - result["fast"]["left"]
    return "mislead" if case.masked or gained > 0.01 * case.points else "sound"


def protocols(blind):
    results, rows = stored("protocols"), []
    for case in (case for case in CASES if (case.model in RECIPES) == blind):
        standard, fast, thorough = (results[case.name][name] for name in ("standard", "fast", "thorough"))
        rows.append(
            [
                f"{case.model}, L{case.norm:g} {case.eps:.3g}".replace("Linf", "L∞"),
                gradients(case, results[case.name]),
                case.points,
                f"{standard['left']} / {fast['left']} / {thorough['left']}",
                f"{standard['passes'] / case.points:,.0f} / {fast['passes'] / case.points:,.0f}",
                f"{standard['seconds'] / fast['seconds']:.0f}",
                f"{thorough['seconds'] / standard['seconds']:.2f}",
            ]
        )
    header = ["Model and threat", "Gradients", "Points", "Survive standard / fast / thorough"]
    return table([*header, "Passes per point, standard / fast", "Fast is quicker by", "Thorough's relative time"], rows)


def published():
    results, rows = stored("published"), []
    for name, known in PUBLISHED.items():
        runs = zip(results[name]["points"], results[name]["seconds"], strict=True)
        figures = [f"{value:.2f}" for value in (known.attacked, known.proved, results[name]["ours"])]
        rows.append([name, f"{known.eps:.3g}", *figures, "; ".join(f"{n:,} in {time:.1f} s" for n, time in runs)])
    header = ["Model", "eps", "Best published attack (%)", "Proved (%)", "Fast (%)", "Points and time"]
    *first, last = map(str, results["hard"]["broken"])
    return (
        f"{table(header, rows)}\n\nOn {results['hard']['points']} points, only a MIP solver was known to break "
        f"`mnist_cnn_a_adv`. With three seeds, the default protocol breaks {', '.join(first)} and {last} of them."
    )


def minimum_norm():
    cells = {}
    for name, results in stored("minimum-norm").items():
        ours = results.pop("ours")
        peer = min(results.values(), key=lambda result: result["median"])
        cell = f"{ours['median']:.3g} / {peer['median']:.3g} ({peer['seconds'] / ours['seconds']:.1f})"
        cells.setdefault(name.rpartition("-")[0], []).append(cell)
    return table(["Model", "L-infinity", "L2", "L1"], [[name, *row] for name, row in cells.items()])


def curves():
    keys = ("dearest_radius_seconds", "seconds", "most_points_over", "whole_seconds", "whole_most_points_over")
    rows = [[name, *(f"{result[key]:.1f}" for key in keys)] for name, result in stored("curves").items()]
    header = ["Model and largest eps", "Dearest radius (s)", "Ten radii (s)", "Excess", "Whole curve (s)", "Excess"]
    return table(header, rows)


def speed(columns):
    """Each column is a title, and the task and the two contenders whose ratio it shows."""
    results = stored("speed-cpu")
    rows = [
        [name, *(ratio(results.get(f"{task} {name}", {}), *pair) for task, *pair in columns.values())]
        for name in MODELS
    ]
    return table(["Model", *columns], [row for row in rows if any(row[1:])])


def scaling():
    results = {name: result for name, result in stored("scaling-cpu").items() if "points" in result}
    keys = ("points", "seconds", "working_mib")
    rows = [
        [f"`{name}`", *(" / ".join(f"{value:,}" for value in r[key]) for key in keys)] for name, r in results.items()
    ]
    return table(["Call", "Points", "Seconds", "Working MiB"], rows)


def paper(name):
    result = stored("papers")[name]
    # One sentence on the page gives the intervals, which would double each table's width.
    return table(
        result["header"], [[re.sub(r" \([\d.]+ to [\d.]+\)", "", cell) for cell in row] for row in result["rows"]]
    )


def smoothing():
    results = {name: result for name, result in stored("certificates").items() if "certified" in result}
    rows = [
        [name, *(f"{100 * count / r['points']:.1f}" for count in r["certified"]), f"{r['draws']:,}"]
        for name, r in results.items()
    ]
    return table(["Training", *(f"L2 {radius} (%)" for radius in RADII), "Draws per point"], rows)


def smoothing_against_art():
    r = stored("certificates")["ART"]
    rows = [
        [name, *(f"{100 * count / r['points']:.1f}" for count in r[key]), r[seconds]]
        for name, key, seconds in (("Ours", "ours", "seconds"), ("ART, at most", "art", "art_seconds"))
    ]
    return table(["Method", *(f"L2 {radius} (%)" for radius in r["radii"]), "CPU seconds per point"], rows)


def exact_proofs():
    keys = ("proved", "undecided", "broken", "published", "seconds")
    rows = [[name, *(r[key] for key in keys)] for name, r in stored("certificates").items() if "proved" in r]
    return table(["Model", "Proved", "Undecided", "Broken", "Published (%)", "CPU seconds"], rows)


def false_certificates():
    r = stored("certificates")["linear"]
    return (
        f"Of {r['points']:,} points, at most {max(r['false'].values())} got a false certificate at any of three radii."
    )


TABLES = {
    "commit": commit,
    "isometry": partial(training, "MNIST:", "MNIST, LeNet", "Fashion", "CIFAR-10, BatchNorm"),
    "small-tasks": small_tasks,
    "fine-tuning": partial(training, "ResNet"),
    "atrm": partial(training, "MNIST at 0.3:"),
    "long-runs": long_runs,
    "recipe": recipe,
    "protocols": partial(protocols, blind=False),
    "blind": partial(protocols, blind=True),
    "published": published,
    "minimum-norm": minimum_norm,
    "curves": curves,
    "attacks": partial(
        speed,
        {f"Against {peer}": ("generate", "euclidean", peer) for peer in ("ART", "torchattacks", "bare loop")}
        | {"In float32, against bare loop": ("generate", "float32", "bare loop")},
    ),
    "steps": partial(
        speed,
        {
            "Eq. 24, against a loop": ("fit", "exact", "loop"),
            "Eq. 24, against jacrev": ("fit", "exact", "jacrev"),
            "PGD-10 training, against ART": ("fit", "PGD-10", "ART PGD-10"),
            "`profile`, against a loop": ("profile", "ours", "loop"),
        },
    ),
    "standard": partial(
        speed,
        {
            "Standard protocol": ("standard", "ours", "pyautoattack"),
            "Fast protocol": ("standard", "fast", "pyautoattack"),
            "Command line, default": ("cli", "thorough", "pyautoattack"),
            "Command line, fast": ("cli", "fast", "pyautoattack"),
        },
    ),
    "scaling": scaling,
    "smoothing": smoothing,
    "smoothing-against-art": smoothing_against_art,
    "exact-proofs": exact_proofs,
    "false-certificates": false_certificates,
} | {name: partial(paper, name) for name in ("iso-table1", "iso-table2", "atrm-table1", "atrm-table2")}


def filled_page():
    def fill(match):
        return f"{match[1]}\n{TABLES[match[2]]()}\n\n{match[3]}"

    return re.sub(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", fill, PAGE.read_text(), flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(filled_page())
