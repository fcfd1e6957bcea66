"""From the final standings to their report."""

import functools
import platform
from dataclasses import asdict
from importlib.metadata import version

import numpy as np
import torch

from art_geometry import __version__
from art_geometry.adapter.network import Network
from art_geometry.evaluation.caveats import eps_share
from art_geometry.evaluation.standings import Standings
from art_geometry.evaluation.tables import is_table, shortest, shrink_examples, threat_record
from art_geometry.reporting.caveats import Caveat
from art_geometry.reporting.report import Outcome, Report
from art_geometry.runtime import ranks

GALLERY_SIZE = 12


def to_report(standings: Standings, title: str, warnings: list[Caveat], seconds: float) -> Report:
    run, threat, broken = standings.run, standings.threat, standings.broken_by != ""
    network, options = run.network, run.options
    name, class_names = options.name, options.class_names
    outcomes = {Outcome.BROKEN: broken, Outcome.INCONCLUSIVE: standings.failed, Outcome.ROBUST: standings.standing}
    outcome = np.select(list(outcomes.values()), [kind.value for kind in outcomes], Outcome.MISCLASSIFIED.value)
    changed_cells = shrink_examples(standings, np.flatnonzero(broken)) if is_table(run) else []
    x_adv = standings.x_adv
    np.copyto(x_adv, run.x, where=~broken.reshape(-1, *(1,) * (x_adv.ndim - 1)))
    shown = np.flatnonzero(broken)
    shown = shown[np.linspace(0, len(shown) - 1, min(len(shown), GALLERY_SIZE)).astype(int)]
    inputs, examples = np.array(run.x[shown], network.numpy_dtype), x_adv[shown]
    predictions = run.decisions.predictions(examples)
    confidences = [_confidence(network, inputs, run.predicted[shown]), _confidence(network, examples, predictions)]
    progress = [*standings.progress, (standings.passes(), int(standings.standing.sum()))]
    return Report(
        name=type(network.classifier.model).__name__ if name is None else str(name),
        protocol=title,
        norm=threat.norm,
        eps=shortest(threat.radius.max().cpu().numpy()),
        eps_share=eps_share(standings),
        class_names=[str(label) for label in (range(network.nb_classes) if class_names is None else class_names)],
        ids=np.arange(len(x_adv)).astype(str),
        labels=np.array(run.labels, np.int64),
        predicted=run.predicted,
        outcome=outcome,
        broken_by=standings.broken_by.astype(str),
        x_adv=x_adv,
        proved=standings.proved,
        changed_cells=changed_cells,
        gallery=shown,
        gallery_inputs=inputs,
        gallery_examples=examples,
        gallery_predictions=predictions,
        gallery_confidences=np.stack(confidences, 1),
        attacks={name: asdict(tally) for name, tally in standings.tallies.items()},
        audit=None,
        warnings=warnings,
        seconds=ranks.from_first(seconds),
        settings={
            "protocol": options.protocol,
            "budget": options.budget and int(options.budget),
            "uniform_eps": bool(threat.radius.min() == threat.radius.max()),
            "seed": int(options.seed),
            "batch_size": int(options.batch_size),
            "outputs": network.outputs.kind,
            "threshold": float(options.threshold or 0.5) if network.nb_classes == 2 else None,
            "mixed_precision": run.model.precise is not run.model,
            "speedups": [speedup.value for speedup in run.model.speedups],
            "device": str(network.device),
            "processes": ranks.count(),
        },
        versions=dict(_versions()),
        threat=threat_record(run, threat),
        provenance={},
        progress=[[passes / len(x_adv), left / len(x_adv)] for passes, left in progress],
    )


@torch.no_grad()
def _confidence(network: Network, x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The model's own probability of each row's class, whatever the decision threshold."""
    if not len(x):
        return np.empty(0)
    logits = network.logits(network.tensor(x)).to(torch.float64, copy=True)
    logits[:, 1] += network.outputs.shift
    return logits.softmax(1).cpu().numpy()[np.arange(len(x)), classes]


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("torch", "numpy", "adversarial-robustness-toolbox", "pyautoattack")
    return {
        "art_geometry": __version__,
        **{name: version(name) for name in packages},
        "python": platform.python_version(),
    }
