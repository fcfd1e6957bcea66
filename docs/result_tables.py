"""The stored benchmark results as Markdown tables."""

from functools import partial

import numpy as np

from art_geometry.reporting.tables import Table
from benchmarks.common import RESULTS, stored
from benchmarks.timing import ratio
from benchmarks.training import rows as training_rows


def training(by_epoch=False):
    """Each row under the strongest protocol that has judged it."""
    results, lines = stored("training"), []
    for name, row in training_rows():
        if name in results and row.task.judge_each_epoch == by_epoch:
            result = results[name]
            protocol = next(name for name in ("thorough", "standard", "fast") if name in result["robust"])
            robust = result["robust"][protocol]
            if by_epoch:
                fall = max(np.maximum.accumulate(robust) - robust)
                cells = [
                    f"{robust[-1]:.1f}",
                    f"{max(robust):.1f}",
                    f"{fall:.1f}",
                    str(result["attack_steps"][-1:] or [1])[1:-1],
                ]
            else:
                cells = [" / ".join(f"{value:.1f}" for value in robust)]
            lines.append([name, f"{result['clean']:.1f}", *cells, protocol * bool(robust), f"{result['seconds']:.0f}"])
    robust_columns = (
        ["Robust at the end (%)", "Best (%)", "Largest fall", "Steps at the end"] if by_epoch else ["Robust (%)"]
    )
    return Table(["Task and trainer", "Clean (%)", *robust_columns, "Protocol", "CPU seconds"], lines).markdown()


def fast_protocol(held_out):
    rows, excess = [], []
    for name, r in stored("protocol-fast").items():
        if r["held_out"] == held_out:
            excess.append(100 * (r["ours"] - r["reference"]) / r["points"])
            times = [f"{r['reference_seconds']:.0f}", f"{r['seconds']:.1f}", f"{r['speedup']:.1f}"]
            rows.append(
                [
                    name + (f" ({r['release']})" if "release" in r else ""),
                    r["kind"],
                    *(str(r[k]) for k in ("points", "reference", "ours")),
                    *times,
                    "yes" if r["audit"]["escalated"] else "no",
                ]
            )
    header = [
        "Model, norm, eps",
        "Kind",
        "Points",
        "Survive standard",
        "Survive fast",
        "Standard (s)",
        "Fast (s)",
        "Ratio",
        "Escalated",
    ]
    summary = (
        f"Fast less standard, in points of accuracy: {np.mean(excess):+.2f} on average, and at most {max(excess):+.2f}."
    )
    return f"{Table(header, rows).markdown()}\n\n{summary}"


def standard_protocol():
    keys = ("points", "reference", "ours", "verdicts_that_differ")
    rows = [[name, *(str(r[key]) for key in keys)] for name, r in stored("protocol-standard").items()]
    return Table(
        ["Model, norm, eps", "Points", "Survive pyautoattack", "Survive evaluate", "Verdicts that differ"], rows
    ).markdown()


def curves():
    rows = [
        [
            name,
            f"{r['seconds']:.1f}",
            f"{r['ratio_to_dearest_radius']:.2f}",
            f"{max(np.subtract(r['curve'][: len(r['single'])], r['single'])):+d}",
        ]
        for name, r in stored("curves").items()
    ]
    return Table(
        ["Model, largest eps, protocol", "Seconds", "Over the dearest radius", "Most extra survivors"], rows
    ).markdown()


def speed(task, pairs, shown):
    """Ratios for `pairs` of (ours, peer); time, memory and achievement for the contenders in `shown`."""
    cases = {name: results for name, results in stored("speed-cpu").items() if name.startswith(f"{task} ")}
    rows, pairs = [], [pair for pair in pairs if any(ratio(results, *pair) for results in cases.values())]
    for name, results in cases.items():
        if any(ratio(results, *pair) for pair in pairs):
            cells = [results.get(key) for key in shown]
            details = [
                " / ".join(form(cell) if cell else "-" for cell in cells)
                for form in (
                    lambda c: f"{np.median(c['ms']):.0f}",
                    lambda c: str(c["peak_mib"]),
                    lambda c: str(c["achieved"]),
                )
            ]
            rows.append([name.split(" ", 1)[1], *(ratio(results, *pair) for pair in pairs), *details])
    header = [
        "Model, size",
        *(f"{ours} against {peer}" for ours, peer in pairs),
        f"ms: {' / '.join(shown)}",
        "Peak MiB",
        "Achieved",
    ]
    width = len(header) - (task == "fit")
    return Table(header[:width], [row[:width] for row in rows]).markdown()


def command_line():
    times = {key: result["ms"][0] / 1000 for key, result in stored("speed-cpu")["cli small 100"].items()}
    return Table(["Command", *times], [["Seconds", *(f"{value:.2f}" for value in times.values())]]).markdown()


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


TABLES = {
    "training": training,
    "training-by-epoch": partial(training, by_epoch=True),
    "fast-tuned": partial(fast_protocol, False),
    "fast-held-out": partial(fast_protocol, True),
    "standard": standard_protocol,
    "curves": curves,
    "exact": partial(
        speed, "fit", [("exact", "jacrev"), ("exact", "loop"), ("exact, bfloat16", "loop")], ["exact", "loop"]
    ),
    "probe": partial(
        speed,
        "fit",
        [("one probe", peer) for peer in ("loop", "ART PGD-10", "one probe, 10 classes")],
        ["one probe", "loop"],
    ),
    "atrm": partial(speed, "fit", [("ATRM", "ART PGD-10"), ("ATRM", "plain PyTorch")], ["ATRM", "ART PGD-10"]),
    "generate": partial(
        speed,
        "generate",
        [*(("euclidean", peer) for peer in ("ART", "torchattacks", "Foolbox", "plain PyTorch")), ("bfgs", "ART")],
        ["euclidean", "ART"],
    ),
    "evaluate": partial(
        speed,
        "evaluate",
        [(ours, "pyautoattack") for ours in ("standard", "standard, bfloat16", "fast")],
        ["standard", "fast", "pyautoattack"],
    ),
    "profile": partial(speed, "profile", [("ours", "loop"), ("ours", "jacrev")], ["ours", "loop"]),
    "cli": command_line,
    "scaling": scaling,
} | {name: partial(paper, name) for name in ("iso-table1", "iso-figure3", "atrm-table1")}
