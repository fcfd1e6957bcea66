"""From a finished ledger to its report."""

from __future__ import annotations

import functools
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version

import numpy as np

from art_geometry import __version__
from art_geometry.evaluation.audit import Audit
from art_geometry.evaluation.diagnosis import eps_share
from art_geometry.evaluation.ledger import Ledger
from art_geometry.evaluation.protocols import Plan
from art_geometry.evaluation.report import Report
from art_geometry.runtime import ranks

_GALLERY = 12


def summarize(
    ledger: Ledger,
    plan: Plan,
    audit: Audit | None,
    warnings: list[str],
    seconds: float,
    name: str | None,
    class_names: Sequence[str] | None,
) -> Report:
    setting, threat = ledger.setting, ledger.threat
    network, broken = setting.network, ledger.broken_by != ""
    outcome = np.select([broken, ledger.failed, ledger.standing], ["broken", "inconclusive", "robust"], "misclassified")
    x_adv = ledger.x_adv
    np.copyto(x_adv, setting.x, where=~broken.reshape(-1, *(1,) * (x_adv.ndim - 1)))
    shown = np.flatnonzero(broken)
    shown = shown[np.linspace(0, len(shown) - 1, min(len(shown), _GALLERY)).astype(int)]
    return Report(
        name=type(network.classifier.model).__name__ if name is None else str(name),
        protocol=plan.describe(ledger),
        norm=threat.norm,
        eps=float(str(threat.radius.max().cpu().numpy())),  # the shortest decimal, not float32's tail
        eps_share=eps_share(ledger),
        class_names=[str(label) for label in (range(network.nb_classes) if class_names is None else class_names)],
        labels=np.array(setting.labels, np.int64),
        predicted=setting.predicted,
        outcome=outcome,
        broken_by=ledger.broken_by.astype(str),
        x_adv=x_adv,
        gallery=shown,
        gallery_inputs=np.array(setting.x[shown], network.numpy_dtype),
        gallery_predictions=setting.judge.predictions(ledger.x_adv[shown]),
        attacks=ledger.stages,
        audit=None if audit is None else asdict(audit),
        warnings=warnings,
        seconds=ranks.from_first(seconds),
        settings={
            "protocol": plan.protocol,
            "uniform_eps": bool(threat.radius.min() == threat.radius.max()),
            "seed": int(setting.seed),
            "batch_size": int(setting.batch_size),
            "outputs": network.outputs.kind,
            "threshold": float(1 / (1 + np.exp(-network.outputs.shift))) if network.nb_classes == 2 else None,
            "mixed_precision": bool(network.mixed_precision),
            "device": str(network.device),
            "processes": ranks.count(),
        },
        versions=dict(_versions()),
    )


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("torch", "numpy", "adversarial-robustness-toolbox", "pyautoattack")
    return {
        "art_geometry": __version__,
        **{name: version(name) for name in packages},
        "python": platform.python_version(),
    }
