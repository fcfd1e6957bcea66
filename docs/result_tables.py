"""The stored benchmark results as Markdown tables."""

from functools import partial

import numpy as np

from art_geometry.reporting.tables import Table
from benchmarks.blind import RECIPES
from benchmarks.certificates import RADII
from benchmarks.common import RESULTS, stored
from benchmarks.published import PUBLISHED
from benchmarks.speed_models import MODELS
from benchmarks.timing import ratio
from benchmarks.training import rows as training_rows
from benchmarks.zoo import CASES


def training(by_epoch=False):
    """Each row under the strongest protocol that has judged it, and then the rows that have not been run."""
    results, lines = stored("training"), []
    names = [name for name, row in training_rows() if row.task.judge_each_epoch == by_epoch]
    for name in filter(results.__contains__, names):
        result = results[name]
        protocol = next(protocol for protocol in ("thorough", "standard", "fast") if protocol in result["robust"])
        robust = result["robust"][protocol]
        if by_epoch:
            fall = max(np.maximum.accumulate(robust) - robust)
            cells = [f"{robust[-1]:.1f}", f"{max(robust):.1f}", f"{fall:.1f}", str(result["attack_steps"][-1])]
        else:
            cells = [" / ".join(f"{value:.1f}" for value in robust)]
        lines.append([name, f"{result['clean']:.1f}", *cells, protocol * bool(robust), f"{result['seconds']:.0f}"])
    columns = ["Robust at the end (%)", "Best (%)", "Largest fall", "Steps at the end"] if by_epoch else ["Robust (%)"]
    header = ["Task and trainer", "Clean (%)", *columns, "Protocol", "CPU seconds"]
    missing = "; ".join(name for name in names if name not in results)
    parts = [Table(header, lines).markdown() if lines else "", f"**Not run:** {missing}." if missing else ""]
    return "\n\n".join(filter(None, parts))


def gradients(case, result):
    """How far a model's true gradients can be trusted, by what the two evaluations found."""
    if case.model in ("rounding", "hidden"):
        return "none"
    return "mislead" if case.kind == "masked" or result["reference"] - result["ours"] >= 0.01 * case.points else "sound"


def protocols(blind):
    fast, thorough, rows = stored("protocol-fast"), stored("protocol-thorough"), []
    for case in CASES:
        if case.name in fast and (case.model in RECIPES) == blind:
            result, longer = fast[case.name], thorough.get(case.name)
            passes = [
                count and f"{count / case.points:,.0f}" for count in (result["reference_passes"], result["passes"])
            ]
            rows.append(
                [
                    case.name,
                    gradients(case, result),
                    str(case.points),
                    f"{result['reference']} / {result['ours']} / {longer['ours'] if longer else '-'}",
                    f"{result['reference_seconds']:.0f} / {result['seconds']:.1f}",
                    f"{result['reference_seconds'] / result['seconds']:.1f}",
                    f"{longer['seconds'] / longer['reference_seconds']:.2f}" if longer else "-",
                    " / ".join(count or "-" for count in passes),
                ]
            )
    header = [
        "Model, norm, eps",
        "Gradients",
        "Points",
        "Survive standard / fast / thorough",
        "Seconds: standard / fast",
    ]
    header += ["Fast is quicker by", "Thorough's time over standard's", "Passes per point: standard / fast"]
    return Table(header, rows).markdown()


def published():
    results, rows = stored("published"), []
    for name, known in PUBLISHED.items():
        if result := results.get(name):
            runs = zip(result["points"], result["seconds"], result["passes"], strict=True)
            costs = [f"{points:,} in {seconds:.1f} s ({passes / points:.0f} each)" for points, seconds, passes in runs]
            figures = [f"{value:.2f}" for value in (known.attacked, known.proved, result["ours"])]
            rows.append([name, f"{known.eps:.3g}", *figures, "; ".join(costs)])
    header = ["Model", "eps", "Best published attack (%)", "Proved (%)", "Fast (%)", "Points, time and passes"]
    hard = results.get("hard")
    counts = hard and (
        f"\n\nOf the {hard['points']} points on which only a MIP solver was known to break `mnist_cnn_a_adv`, the "
        f"default protocol breaks {', '.join(map(str, hard['broken']))} with seeds 0, 1 and 2."
    )
    return Table(header, rows).markdown() + (counts or "")


def minimum_norm():
    rows = []
    for name, results in stored("minimum-norm").items():
        ours = results.pop("ours")
        peer = min(results, key=lambda key: results[key]["median"])
        medians = [f"{result['median']:.4g}" for result in (ours, results[peer])]
        rows.append([name, *medians, peer, f"{results[peer]['seconds'] / ours['seconds']:.1f}"])
    return Table(["Model, norm", "Our median", "Best peer's", "That peer", "Ours is quicker by"], rows).markdown()


def curves():
    keys = ("dearest_radius_seconds", "seconds", "most_points_over", "whole_seconds", "whole_most_points_over")
    rows = [[name, *(f"{result[key]:.1f}" for key in keys)] for name, result in stored("curves").items()]
    header = [
        "Model, largest eps",
        "Dearest radius (s)",
        "Ten radii (s)",
        "At most over",
        "Whole curve (s)",
        "At most over",
    ]
    return Table(header, rows).markdown()


def speed(task, pairs, *, held_out=False):
    """Ratios for `pairs` of (ours, peer), and each contender's time and achievement."""
    shown, rows = list(dict.fromkeys(name for pair in pairs for name in pair)), []
    for key, results in stored("speed-cpu").items():
        kind, name = key.split(" ", 1)
        if kind == task and (name in MODELS and MODELS[name].held_out) == held_out:
            cells = [results.get(contender) for contender in shown]
            times = " / ".join(f"{np.median(cell['ms']) / 1000:.2f}" if cell else "-" for cell in cells)
            achieved = " / ".join(str(cell["achieved"]) if cell else "-" for cell in cells)
            rows.append([name, *(ratio(results, *pair) for pair in pairs), times, achieved])
    header = ["", *(f"{ours} against {peer}" for ours, peer in pairs), f"Seconds: {' / '.join(shown)}", "Achieved"]
    width = len(header) - (task in ("fit", "ablation", "cli"))
    return Table(header[:width], [row[:width] for row in rows]).markdown()


def scaling():
    results = stored("scaling-cpu")
    leak, jacobian = results.pop("200 calls of generate"), results.pop("224 x 224 Jacobian")
    rows = [
        [name, *(" / ".join(map(str, r[key])) for key in ("points", "seconds", "working_mib"))]
        for name, r in results.items()
    ]
    return (
        f"{Table(['Call', 'Points', 'Seconds', 'Working MiB'], rows).markdown()}\n\n"
        f"Over 200 calls of `generate`, the process grew by {leak['growth_mib']} MiB. The Jacobian of ResNet-18 with "
        f"1,000 classes at 224 x 224 took {jacobian['seconds']} s and at most {jacobian['peak_mib']} MiB, of which "
        f"{jacobian['result_mib']} are the result."
    )


def paper(name):
    return (RESULTS / "papers" / f"{name}-reduced.md").read_text().split("\n\n")[1].strip()


ATTACK_PAIRS = [*(("euclidean", peer) for peer in ("torchattacks", "bare loop", "ART")), ("float32", "bare loop")]


def smoothing():
    results = {name: result for name, result in stored("certificates").items() if "certified" in result}
    rows = [
        [name, *(f"{100 * count / r['points']:.1f}" for count in r["certified"]), f"{r['draws']:,}", str(r["seconds"])]
        for name, r in results.items()
    ]
    header = ["Training", *(f"L2 {radius} (%)" for radius in RADII), "Draws per point", "CPU seconds per point"]
    return Table(header, rows).markdown()


def smoothing_against_art():
    r = stored("certificates")["ART"]
    rows = [
        [name, *(f"{100 * count / r['points']:.1f}" for count in r[key]), str(r[seconds])]
        for name, key, seconds in (("Ours", "ours", "seconds"), ("ART, at most", "art", "art_seconds"))
    ]
    return Table(["", *(f"L2 {radius} (%)" for radius in r["radii"]), "CPU seconds per point"], rows).markdown()


def exact_proofs():
    keys = ("proved", "undecided", "broken", "published", "seconds")
    rows = [[name, *(str(r[key]) for key in keys)] for name, r in stored("certificates").items() if "proved" in r]
    return Table(["Model", "Proved", "Undecided", "Broken", "Published (%)", "CPU seconds"], rows).markdown()


def false_certificates():
    r = stored("certificates")["linear"]
    rows = [[radius, f"{count} of {r['points']:,}", f"{100 * r['alpha']:g}%"] for radius, count in r["false"].items()]
    return Table(["L2 radius", "False certificates", "Allowed"], rows).markdown()


TABLES = {
    "training": training,
    "training-by-epoch": partial(training, by_epoch=True),
    "protocols": partial(protocols, blind=False),
    "blind": partial(protocols, blind=True),
    "published": published,
    "minimum-norm": minimum_norm,
    "curves": curves,
    "generate": partial(speed, "generate", ATTACK_PAIRS),
    "generate-held-out": partial(speed, "generate", ATTACK_PAIRS, held_out=True),
    "fit": partial(speed, "fit", [("exact", "loop"), ("exact", "jacrev"), ("PGD-10", "ART PGD-10")]),
    "profile": partial(speed, "profile", [("ours", "loop"), ("ours", "jacrev")]),
    "fast": partial(speed, "fast", [("ours", "release")]),
    "standard": partial(speed, "standard", [("ours", "pyautoattack")]),
    "ablation": partial(speed, "ablation", [("with", "without")]),
    "cli": partial(speed, "cli", [("thorough", "pyautoattack"), ("fast", "pyautoattack")]),
    "scaling": scaling,
    "smoothing": smoothing,
    "smoothing-against-art": smoothing_against_art,
    "exact-proofs": exact_proofs,
    "false-certificates": false_certificates,
} | {name: partial(paper, name) for name in ("iso-table1", "iso-figure3", "atrm-table1")}
