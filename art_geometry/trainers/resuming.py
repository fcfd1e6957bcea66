"""Whether a checkpoint belongs to this training run."""

import inspect
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier

from art_geometry.adapter.network import defences
from art_geometry.runtime.checkpoints import Checkpoint, architecture, digest
from art_geometry.trainers.batches import Source
from art_geometry.trainers.options import FitOptions

_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "lr", "last_epoch"}


def checkpoint_of(
    classifier: PyTorchClassifier, method: str, settings: dict[str, Any], source: Source, options: FitOptions
) -> Checkpoint | None:
    if options.checkpoint is None:
        return None
    optimizer, loss, settings = classifier.optimizer, classifier.loss, dict(settings)
    penalty, constraints = settings.pop("penalty"), settings.pop("constraints", None)
    in_version_1 = {
        "model": architecture(classifier.model),
        "method": [method, settings, options.freeze_batchnorm, repr(loss)],
        "data set or batch size": source.identity,
        "optimizer": [type(optimizer).__name__, [len(group["params"]) for group in optimizer.param_groups]],
        "scheduler": [type(options.scheduler).__name__, options.scheduler_interval],
    }
    added = {f"{name} in the loss": getattr(loss, name, None) for name in _keywords(loss)}
    added |= {"preprocessing (mean, std or defences)": defences(classifier), "clip_values": classifier.clip_values}
    optional = {"average": options.average, "augment": _describe(options.augment), "clip_norm": options.clip_norm}
    optional |= {"penalty": _describe(penalty), "constraints": constraints}
    identity = in_version_1 | added | optional | {"data set": source.contents()}
    # Version 1 had none of the optional settings, so its files fit only a run that uses none.
    in_use = {name: value for name, value in optional.items() if value is not None}
    return Checkpoint(options.checkpoint, identity, lambda: in_version_1 | in_use)


def require_same_settings(optimizer: torch.optim.Optimizer, scheduler: Any, saved: dict[str, Any]) -> None:
    """Loading the saved state would silently replace a new learning rate, weight decay or schedule."""
    groups, different = saved["optimizer"]["param_groups"], set()
    first_rates = saved.get("first_rates") or [saved["history"][0]["lr"]] + [None] * (len(groups) - 1)
    for group, earlier, first_rate in zip(optimizer.param_groups, groups, first_rates, strict=True):
        cycled = {"momentum", "betas"} if "max_momentum" in group else set()
        different |= _differences(group, earlier, set(group) - cycled)
        # A scheduler keeps the rate that it started from. Without one, the rate is a new run's or the saved one.
        if "initial_lr" not in group and first_rate is not None and group["lr"] not in (first_rate, earlier["lr"]):
            different.add("lr")
    if scheduler is not None:
        different |= _differences(scheduler.state_dict(), saved["scheduler"], set(_keywords(scheduler)))
    if different:
        names = " and ".join(sorted({"learning rate" if name.endswith("lr") else name for name in different}))
        raise ValueError(f"checkpoint was made for a different {names}. The file is untouched; choose another path.")


def _describe(function: Any) -> Any:
    """A user's function by its name and the constants in its code, which tell most lambdas apart."""
    code = getattr(function, "__code__", None)
    if code is None:
        return function
    return [function.__name__, code.co_names, [value for value in code.co_consts if isinstance(value, int | float)]]


def _differences(now: dict[str, Any], earlier: dict[str, Any], names: set[str]) -> set[str]:
    shared = (names - _NOT_SETTINGS) & now.keys() & earlier.keys()
    return {name for name in shared if digest(now[name]) != digest(earlier[name])}


def _keywords(instance: Any) -> list[str]:
    """What an object was built with is a setting. Its other attributes may be the state of a run."""
    return list(inspect.signature(type(instance).__init__).parameters)[1:]
