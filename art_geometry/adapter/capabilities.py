"""Refusals for models whose derivatives would be missing or silently wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from art_geometry.adapter.network import Network
from art_geometry.geometry.jacobians import Linearization, Model
from art_geometry.runtime.modes import module_mode
from art_geometry.runtime.randomness import seeded

# Dynamic quantization scales by the batch, and moves a logit by a percent or so of their range.
_MOST_BATCH_EFFECT = 0.05
_UNUSED_GAP = 100  # a class this far below the top one may be masked, and says nothing of that range


def require_gradient(network: Network) -> None:
    _refuse_token_ids(network)
    if not network.trial.differentiable:
        raise ValueError(
            "The classifier's output has no gradient in its input: the model detaches it, or runs under no_grad. "
            "Remove that, or use evaluate, whose black-box attack needs no gradient."
        )


def require_independent_rows(network: Network) -> None:
    """The trial's last row has no cotangent, so it should have no gradient. Nor should its company change a row."""
    _refuse_token_ids(network)
    trial, reference = network.trial, network.trial.reference.logits

    def logits(x: Tensor) -> Tensor:
        with torch.no_grad(), seeded(0):
            return network.logits(x)

    noise = (logits(trial.sample) - reference).abs().max()
    firsts = torch.stack([logits(torch.cat([trial.sample[:1], others]))[0] for others in _other_company(network)])
    gaps = reference.amax(1, keepdim=True) - reference
    spread = torch.maximum(gaps.masked_fill(gaps > _UNUSED_GAP, 0).max(), gaps.kthvalue(2).values.max())
    leaks = trial.differentiable and trial.reference.gradients[0][-1].nan_to_num(0).any()
    if leaks or (firsts - reference[0]).abs().nan_to_num(0).max() > _MOST_BATCH_EFFECT * spread + 4 * noise:
        raise ValueError(
            "The model mixes the rows of a batch even when predicting, so a point has no prediction of its own. "
            "Normalize by fixed statistics; for BatchNorm, build it with track_running_stats=True."
        )


def require_atrm_derivatives(network: Network, metric: str) -> None:
    if metric == "euclidean":
        require_gradient(network)
    else:
        require_second_derivative(network, training=False, remedy="pass metric='euclidean'")


def require_trainable_jacobian(network: Network, freeze_batchnorm: bool, remedy: str) -> None:
    with module_mode(network.model, training=True, freeze_batchnorm=freeze_batchnorm):
        require_second_derivative(network, training=True, remedy=remedy)


def require_second_derivative(network: Network, *, training: bool, remedy: str) -> None:
    require_gradient(network)
    if names := network.preprocessing.numpy_steps(training=training):
        raise ValueError(
            f"The numpy defence {names[0]} has no second derivative. Use a PyTorch version of it, or {remedy}."
        )
    f = network.training_logits if training else network.logits
    if fault := _fault(f, network.sample):
        raise ValueError(
            f"{_culprit(network, f)} {fault}. Write it with plain torch operations (in an autograd function, its "
            f"backward too), or {remedy}."
        )


def _other_company(network: Network) -> Iterator[Tensor]:
    """Stand-ins for all but the first row of the sample, whose own rows may be too alike to move a statistic."""
    sample = network.sample
    yield sample[:1].expand_as(sample[1:])
    for bound, fallback in zip(network.box or (None, None), (sample.amin(0), sample.amax(0)), strict=True):
        yield (sample[1:] + (fallback if bound is None else bound.where(bound.isfinite(), fallback))) / 2


def _refuse_token_ids(network: Network) -> None:
    """A model that casts its inputs to ids runs on real values, so no error has shown what it takes."""
    trial, sample = network.trial, network.sample
    lookups = (call.argument(0, "input") for call in trial.calls if call.function in (F.embedding, F.embedding_bag))
    if sample.ndim == 2 and any(torch.equal(ids.flatten().to(sample), sample.flatten()) for ids in lookups):
        raise ValueError(
            "The model takes token ids, which no small perturbation changes. Attack the embeddings: wrap the layers "
            "that follow them."
        )


def _fault(f: Model, x: Tensor) -> str | None:
    """Tests ``<J^T v, u> = <v, J u>``, which fails where a backward pass cannot itself be differentiated."""
    with torch.enable_grad():
        at = Linearization(f, x)
        # Fixed, generic values: a check must not use up the caller's random numbers.
        v = torch.arange(1, at.logits.numel() + 1, dtype=x.dtype, device=x.device).sin().view(at.logits.shape)
        v[1:] = 0
        try:
            pulled, pushed = at.pull_and_push(v, 1.0)
            at.gradient(pulled, pulled.detach())
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"has no second derivative ({str(error).splitlines()[0]})"
    if pulled[1:].abs().sum() > 0:
        return "mixes the rows of a batch, so it has no Jacobian per sample"
    squared = pulled.detach().square().sum()
    if ((v * pushed).sum() - squared).abs() > 0.02 * squared:
        return "has no second derivative (its backward pass is not differentiable)"
    return None


def _culprit(network: Network, f: Model) -> str:
    """Names the innermost layer that shows the fault by itself."""
    calls: list[tuple[str, nn.Module, Tensor]] = []

    def recorder(name: str) -> Callable[..., None]:
        def record(module: nn.Module, args: tuple[Any, ...], _: Any) -> None:
            if len(args) == 1 and isinstance(args[0], Tensor) and args[0].is_floating_point():
                calls.append((name, module, args[0].detach().clone()))

        return record

    hooks = [layer.register_forward_hook(recorder(name)) for name, layer in network.classifier.model.named_modules()]
    try:
        Linearization(f, network.sample)
    finally:
        for hook in hooks:
            hook.remove()
    with seeded(0):
        for name, module, x in calls:  # hooks fire innermost first
            try:
                if name and _fault(lambda v, layer=module: layer(v).flatten(1), x):  # type: ignore[misc]
                    return f"Layer {name!r} ({type(module).__name__})"
            except AttributeError, IndexError, ValueError:
                continue  # it does not map one batch to another, so it cannot be tried alone
    return f"The model ({type(network.classifier.model).__name__}) or its preprocessing"
