"""All that a search knows of a model: logits, and their derivatives in the input."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from art_geometry.geometry.jacobians import Linearization
from art_geometry.runtime.chunks import at_round_size, in_chunks
from art_geometry.runtime.precision import rounding
from art_geometry.runtime.randomness import draw_seed, seeded
from art_geometry.runtime.speedups import MixedPrecision, QuickForward, Workload, in_bfloat16, in_full_precision
from art_geometry.runtime.switch import Speedup, allowed_speedups
from art_geometry.runtime.trial import Trial
from art_geometry.search.soft_gates import SoftGates

_ERROR_HEADROOM = 2  # a margin holds the errors of two logits
AVERAGED_DRAWS = 8


@dataclass
class Passes:
    """Rows sent through a model, forward only or with a gradient."""

    forward: int = 0
    gradient: int = 0


@dataclass(frozen=True)
class SearchModel:
    """A model under its checked speed-ups, in chunks that suit the device.

    Attributes:
        unit: The size of the input's range, per feature.
        full_precision: The same model without bfloat16, if this one uses it.
        draws: How many passes each result is the mean of.
        draw_seed: If set, each call makes the same draws, so that two inputs can be compared.
    """

    trial: Trial
    forward: QuickForward
    workload: Workload
    unit: Tensor
    passes: Passes
    test_for_randomness: Callable[[], bool]
    mixed_precision: MixedPrecision = False
    full_precision: SearchModel | None = None
    draws: int = 1
    draw_seed: int | None = None

    def with_bfloat16(self, wanted: MixedPrecision) -> SearchModel:
        halved = in_bfloat16(self.trial, self.workload, self.forward, wanted)
        return self if halved is None else replace(self, forward=halved, mixed_precision=wanted, full_precision=self)

    @property
    def is_random(self) -> bool:
        return self.test_for_randomness()

    @cached_property
    def averaged(self) -> SearchModel:
        """For a random model, the mean over several draws."""
        if not self.is_random:
            return self
        precise = None if self.full_precision is None else self.full_precision.averaged
        return replace(self, draws=AVERAGED_DRAWS, full_precision=precise)

    def with_common_draws(self) -> SearchModel:
        return replace(self, draw_seed=draw_seed()) if self.is_random else self

    @property
    def precise(self) -> SearchModel:
        return self.full_precision or self

    @property
    def as_asked(self) -> SearchModel:
        """For attacks that need small differences to be right: in bfloat16 only if the user insisted on it."""
        return self if self.mixed_precision is True else self.precise

    @property
    def nb_classes(self) -> int:
        return self.trial.reference.logits.shape[1]

    @property
    def speedups(self) -> list[Speedup]:
        chunked = self.chunk_size < self.workload.per_pass and Speedup.CHUNKS in allowed_speedups()
        return [*self.forward.speedups, *[Speedup.CHUNKS] * chunked]

    @property
    def chunk_size(self) -> int:
        # bfloat16 halves the tensors, apart from those of the first layer.
        size = self.trial.chunk_size if self.full_precision is None else self.trial.chunk_size * 3 // 2
        return max(1, size // self.draws)

    @cached_property
    def has_gates(self) -> bool:
        return self.trial.differentiable and any(call.function in self._soft_gates.rules for call in self.trial.calls)

    def uncertainty(self, logits: Tensor) -> Tensor:
        """How far each row's margin may be from the one that the plain model gives."""
        # ART's predict returns float32, whatever the model computes in.
        share = max(rounding(logits.device, torch.float32), _ERROR_HEADROOM * self.forward.logit_error)
        return share * logits.nan_to_num(nan=0, posinf=0, neginf=0).abs().amax(-1)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            self.passes.gradient += len(x) * self.draws
        else:
            self.passes.forward += len(x) * self.draws
        run = self.forward if self.draws == 1 else self._mean_of_draws
        run = partial(at_round_size, run) if self._rounds_sizes else run
        parts = list(in_chunks(lambda rows: run(x[rows]), len(x), self.chunk_size))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _mean_of_draws(self, x: Tensor) -> Tensor:
        # One call for each draw, since a model may share a draw among the rows of a batch.
        with nullcontext() if self.draw_seed is None else seeded(self.draw_seed):
            return torch.stack([self.forward(x) for _ in range(self.draws)]).mean(0)

    def gradient(
        self, x: Tensor, slope: Callable[[Tensor], Tensor], *, sharpness: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits at `x`, and the input gradient of a loss whose gradient in the logits is `slope(logits)`.

        With a `sharpness`, the gradient passes through soft gates.
        """
        if sharpness is not None:
            self._soft_gates.sharpness = sharpness
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            with self._soft_gates if sharpness is not None and self.has_gates else nullcontext():
                logits = self(x)
        values = logits.detach()
        if not self.trial.differentiable:
            return values, torch.zeros_like(x)
        return values, torch.autograd.grad(logits, x, slope(values))[0].contiguous()

    def linearize(self, x: Tensor, *, twice: bool = True) -> Linearization:
        """For Jacobians, and with `twice`, for second derivatives too."""
        self.passes.gradient += len(x)
        return Linearization(self._twice_differentiable if twice else self.forward, x)

    @cached_property
    def _rounds_sizes(self) -> bool:
        convolves = Speedup.DENSE in self.forward.speedups or any(c.function is torch.conv2d for c in self.trial.layers)
        wanted = self.workload.varied_sizes and self.trial.sample.is_cpu and Speedup.CHUNKS in allowed_speedups()
        return wanted and convolves and not self.is_random

    @cached_property
    def _soft_gates(self) -> SoftGates:
        return SoftGates()

    @cached_property
    def _twice_differentiable(self) -> QuickForward:
        trial = Trial(self.trial.forward, self.trial.sample, second_order=True)
        precise = in_full_precision(trial, self.workload)
        return in_bfloat16(trial, self.workload, precise, self.mixed_precision) or precise
