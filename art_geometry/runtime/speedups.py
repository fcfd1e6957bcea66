"""Which speed-ups a model gets. Each must first reproduce the plain pass, and otherwise gives way to it."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from art_geometry.runtime import convolutions, products
from art_geometry.runtime.interception import GuardedInterception, Interception, Rules
from art_geometry.runtime.precision import has_bfloat16
from art_geometry.runtime.second_order import RECURRENT
from art_geometry.runtime.selections import SELECTIONS
from art_geometry.runtime.switch import Speedup, allowed_speedups
from art_geometry.runtime.trial import Observation, Trial
from art_geometry.runtime.weights import WeightForms, foldable

type MixedPrecision = bool | Literal["auto"]

# Smaller jobs are over before the checks have paid for themselves, and smaller calls cost mostly Python's time.
_LEAST_TRIALS_OF_WORK, _LEAST_MULTIPLICATIONS_PER_CALL = 12, 2**20


class Tolerance(NamedTuple):
    """Errors as shares of the largest logit and of a gradient's length.

    Rounding alone flips ReLUs and max-pools. On a trained ResNet-18 that moves a gradient by up to 2% in float32, and
    by 30% or more in bfloat16, differently at each step.
    """

    logits: float
    gradient: float


_FULL_PRECISION, _BFLOAT16 = Tolerance(logits=1e-4, gradient=0.04), Tolerance(logits=0.05, gradient=0.5)
_TF32 = Tolerance(logits=4e-3, gradient=0.2)  # a GPU's convolutions round, and differently for each memory format


class Workload(NamedTuple):
    """About how many rows a job sends through the model in one pass, and in all.

    With `varied_sizes`, its batches come in every size, and the model is known to treat each row on its own.
    """

    per_pass: float
    total: float
    constant_weights: bool = True
    varied_sizes: bool = False


class QuickForward:
    """A trial's `forward` under some speed-ups.

    Attributes:
        speedups: Those in use. They are dropped if a pass ever fails under them.
        logit_error: The error that the check saw, as a share of the largest logit.
    """

    def __init__(self, trial: Trial, speedups: Sequence[Speedup], *, constant_weights: bool = False) -> None:
        self._forward, self.speedups, self.logit_error = trial.forward, tuple(speedups), 0.0
        self.checked = False
        self._weights = WeightForms(
            trial,
            constant=constant_weights and bool(speedups),
            fold=Speedup.FOLDING in speedups,
            channels_last=Speedup.CHANNELS_LAST in speedups,
            bfloat16=Speedup.BFLOAT16 in speedups,
        )
        recurrent = not trial.in_weights and any(call.function in RECURRENT for call in trial.calls)
        self._plain = Interception(RECURRENT) if recurrent else nullcontext()
        self._quick = GuardedInterception(*self._rules())

    def __call__(self, x: Tensor) -> Tensor:
        if self.speedups:
            try:
                return self.forced(x)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self.speedups = ()
        with self._plain:
            return self._forward(x)

    def forced(self, x: Tensor) -> Tensor:
        halved = Speedup.BFLOAT16 in self.speedups
        with torch.autocast(x.device.type, torch.bfloat16) if halved else nullcontext(), self._plain, self._quick:
            logits = self._forward(x)
        self._weights.finish_pass()
        return logits

    def _dense(self, convolve: Any, proceed: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The check must meet the replacement, however few its rows."""
        if self.checked and input.numel() < products.LEAST_INPUT_VALUES:
            return proceed(input, *args, **kwargs)
        return products.dense_as_convolution(convolve, proceed, input, *args, **kwargs)

    def _rules(self) -> Iterator[Rules]:
        thin, every = Speedup.THIN_GRADIENT in self.speedups, Speedup.DOUBLE_BACKWARD in self.speedups
        convolution = partial(convolutions.with_input_gradient, thin=thin, every=every)
        yield self._weights.rules()
        if thin or every:
            yield {torch.conv2d: convolution}
        if every:
            yield SELECTIONS
        if Speedup.DENSE in self.speedups:
            yield {F.linear: partial(self._dense, partial(convolution, torch.conv2d))}
        if Speedup.ATTENTION in self.speedups:
            yield {F.scaled_dot_product_attention: products.attention_as_products}


def in_full_precision(trial: Trial, workload: Workload) -> QuickForward:
    """The model with each speed-up that suits it and passes the check."""
    plain = QuickForward(trial, ())
    candidates = [speedup for speedup in _suitable(trial, workload) if speedup in allowed_speedups()]
    if not candidates or not _pays(trial, workload):
        return plain
    tolerance = _TF32 if trial.sample.is_cuda and trial.sample.dtype == torch.float32 else _FULL_PRECISION
    if quick := _checked(trial, workload, candidates, tolerance):
        return quick
    quick = plain
    for speedup in candidates if len(candidates) > 1 else ():
        quick = _checked(trial, workload, [*quick.speedups, speedup], tolerance) or quick
    return quick


def in_bfloat16(trial: Trial, workload: Workload, precise: QuickForward, wanted: MixedPrecision) -> QuickForward | None:
    """`precise` with bfloat16 on top, where that is native and passes the check, and with "auto", pays."""
    possible = trial.sample.dtype == torch.float32 and has_bfloat16(trial.sample.device)
    if not (wanted and possible and Speedup.BFLOAT16 in allowed_speedups()):
        return None
    if wanted == "auto" and not (len(trial.layers) > 2 and _pays(trial, workload)):
        return None
    attends = any(call.function is F.scaled_dot_product_attention for call in trial.calls)
    unfuse = attends and trial.sample.is_cpu and not trial.second_order and Speedup.ATTENTION in allowed_speedups()
    return _checked(trial, workload, [*precise.speedups, Speedup.BFLOAT16, *[Speedup.ATTENTION] * unfuse], _BFLOAT16)


def _suitable(trial: Trial, workload: Workload) -> Iterator[Speedup]:
    weights = [call.argument(1, "weight") for call in trial.layers]
    convolves, on_cpu = any(weight.ndim == 4 for weight in weights), trial.sample.is_cpu
    if convolves:
        yield Speedup.CHANNELS_LAST
    if workload.constant_weights and foldable(trial):
        yield Speedup.FOLDING
    if on_cpu and any(map(convolutions.is_thin, weights)):
        yield Speedup.THIN_GRADIENT
    if on_cpu and convolves and trial.second_order:
        yield Speedup.DOUBLE_BACKWARD
    if on_cpu and products.has_slow_matrix_products() and any(map(products.is_large_dense, weights)):
        yield Speedup.DENSE


def _pays(trial: Trial, workload: Workload) -> bool:
    per_call = trial.multiplications * workload.per_pass / max(1, len(trial.calls))
    return workload.total >= _LEAST_TRIALS_OF_WORK * len(trial.sample) and per_call >= _LEAST_MULTIPLICATIONS_PER_CALL


def _checked(trial: Trial, workload: Workload, speedups: list[Speedup], tolerance: Tolerance) -> QuickForward | None:
    try:
        quick = QuickForward(trial, speedups, constant_weights=workload.constant_weights)
        logit_error, gradient_error = _errors(trial.observe(quick.forced), trial.reference)
    except Exception:  # the plain pass has just run, so whatever fails here is the speed-up's doing
        return None
    quick.checked, quick.logit_error = True, logit_error
    return quick if logit_error <= tolerance.logits and gradient_error <= tolerance.gradient else None


def _errors(found: Observation, reference: Observation) -> list[float]:
    """The worst error of the logits and of the gradients, which is NaN if anything is."""
    tiny = torch.finfo(torch.float32).tiny
    logit_error = (found.logits - reference.logits).abs().max() / reference.logits.abs().max().clamp_min(tiny)
    errors = [logit_error.new_zeros(())]
    if reference.gradients:
        lengths = torch.stack([gradient.norm() for gradient in reference.gradients])
        # A bias in front of BatchNorm has a gradient of rounding error alone.
        lengths[1:] = lengths[1:].clamp_min(lengths.max() / 100)
        differences = [(ours - plain).norm() for ours, plain in zip(found.gradients, reference.gradients, strict=True)]
        errors += (torch.stack(differences) / lengths.clamp_min(tiny)).to(logit_error.dtype)
    return torch.stack([logit_error, torch.stack(errors).max()]).tolist()
