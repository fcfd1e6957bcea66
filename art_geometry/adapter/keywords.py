"""Refuses unknown keywords, with the form that those of ART take here."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

# Keywords from ART's attacks and trainers that have another form here.
_REMEDIES = {
    "random_eps": "ATRMTrainer ramps eps up by itself; for an attack, pass an array with one eps per sample.",
    "minimal": "Use MinimumNormAttack, or robustness_curve with no eps.",
    "training_mode": "fit always trains in train mode; pass freeze_batchnorm=True to keep BatchNorm's statistics.",
    "targeted": "Training and evaluation are untargeted; ATRMAttack takes targets.",
    "summary_writer": "ATRMAttack takes one. To log training, pass callback= to fit.",
    "verbose": "Pass it to fit.",
    "nb_epochs": "Pass it to fit or fit_generator.",
    "batch_size": "Pass it to fit; a generator has its own batch size.",
    "drop_last": "Pass it to fit; a DataLoader has its own drop_last.",
    "use_amp": "Pass mixed_precision=True to fit.",
    "attacks": "Pass one ART attack as PartialIsometryTrainer(attack=...), or any number to evaluate(attacks=[...]).",
    "parallel_pool_size": "Run evaluate under torchrun to use several processes.",
    "estimator_orig": "Use evaluate(classifier, ..., surrogate=...) to attack one model and judge another.",
    "beta": "TRADES's beta is TRADESTrainer(weight=...).",
    "eps_step": "The attack sets its own step size from eps.",
    "max_iter": "The attack sets its own number of steps.",
    "eps": "Pass it to a trainer with a threat model, such as ATRMTrainer. In fit, the radius is validation_eps.",
}
# Scripts often spell out these defaults of ART's, which ask for nothing that is missing here.
_OFF_IN_ART = ("random_eps", "minimal", "targeted", "summary_writer", "use_amp")


def refuse_unknown(given: Mapping[str, Any], accepted: Callable[..., Any] | Collection[str], owner: str) -> None:
    for name, value in given.items():
        if name in _OFF_IN_ART and value is False:
            continue
        known = list(inspect.signature(accepted).parameters if callable(accepted) else accepted)
        if name not in known or callable(accepted):
            close = difflib.get_close_matches(name, [other for other in known if other != name], 1)
            remedy = _REMEDIES.get(name) or (f"Did you mean {close[0]!r}?" if close else "")
            raise UnknownOption(f"{owner} has no option {name!r}. {remedy}".strip())


class UnknownOption(TypeError, ValueError):
    """Python raises TypeError for an unknown keyword, and ART's `set_params` raises ValueError."""
