"""Per-sample Jacobians: one recorded forward pass, pulled back along many directions with `torch.func.vmap`."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from art_geometry.runtime.chunks import chunk_size, in_chunks, require_memory
from art_geometry.runtime.modes import without_autocast, without_replicas
from art_geometry.runtime.second_order import SecondOrder
from art_geometry.runtime.speedups import Workload, in_full_precision
from art_geometry.runtime.trial import TRIAL_ROWS, Trial, naming_checkpoints

type Model = Callable[[Tensor], Tensor]
_LEAST_VECTORIZED = 16
_TYPICAL_TENSORS = 3  # a pass's activations, in units of its largest tensor
_LEAST_PULLS_FOR_SPEEDUPS = 256  # these functions keep nothing between calls, so each call pays for the check


class Linearization:
    """`f` at `x`: its logits, and products with each row's own Jacobian J.

    The pass is recorded by autograd, because `torch.func.vjp` rejects old-style autograd functions and any update
    of a buffer. Dropout therefore uses one mask for all directions.
    """

    def __init__(self, f: Model, x: Tensor, *, update_running: bool = False) -> None:
        self.x = x if x.requires_grad else x.detach().requires_grad_()
        mode = SecondOrder(update_running=update_running)
        with torch.enable_grad():
            own_copy = self.x.clone()  # a first layer may work in place
            with without_replicas(f), mode:
                logits = f(own_copy)
            logits = logits.to(torch.promote_types(logits.dtype, x.dtype))  # under the caller's autocast
            self.logits = logits[None] if logits.ndim == 1 and len(x) == 1 else logits  # after a final squeeze()
        self.batchnorm, self.activation_bytes = mode.batchnorm, mode.activation_bytes + x.nbytes
        if self.logits.ndim != 2 or len(self.logits) != len(x):
            raise ValueError(f"f must return logits of shape ({len(x)}, classes), not {tuple(logits.shape)}.")
        if not self.logits.requires_grad:
            raise ValueError("f's output has no gradient: it detaches its input, or runs under no_grad.")

    def gradient(self, output: Tensor, cotangent: Tensor, *, graph: bool = False, of: Tensor | None = None) -> Tensor:
        """The gradient of ``<output, cotangent>`` in x (or in `of`), with batch statistics held constant."""
        source = self.x if of is None else of
        if not output.requires_grad:
            return torch.zeros_like(source)
        with self.batchnorm.held(), naming_checkpoints():
            (result,) = torch.autograd.grad(
                output, source, cotangent, retain_graph=True, create_graph=graph, allow_unused=True
            )
        if result is None and output is self.logits:
            raise ValueError("f's output has no gradient in its input: it detaches the input.")
        return torch.zeros_like(source) if result is None else result

    def pull(self, cotangent: Tensor, *, graph: bool = False) -> Tensor:
        """``J^T v`` for `cotangent` v of shape (n, c). With `graph`, it is differentiable."""
        return self.gradient(self.logits, cotangent, graph=graph)

    def pull_each(self, cotangents: Tensor, *, graph: bool = False) -> Tensor:
        """`pull` for each of k cotangents per row: (n, k, c) to (n, k, *input)."""

        def pull_chunk(chunk: slice) -> Tensor:
            part = cotangents[:, chunk]
            if part.shape[1] > 1:
                try:
                    with warnings.catch_warnings():
                        warnings.filterwarnings("ignore", "There is a performance drop")
                        return torch.func.vmap(lambda v: self.pull(v, graph=graph), 1, 1)(part)
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError:
                    pass  # a backward pass that leaves torch, or reads its values, cannot be vectorized
            return torch.stack([self.pull(v, graph=graph) for v in part.unbind(1)], 1)

        # On the CPU vmap saves only Python's overhead, and its copies cost more than that once the passes are large.
        size = chunk_size(self.x.device, self.activation_bytes, self.activation_bytes / _TYPICAL_TENSORS)
        parts = in_chunks(pull_chunk, cotangents.shape[1], 1 if self.x.is_cpu and size < _LEAST_VECTORIZED else size)
        if graph:
            return torch.cat(list(parts), 1)
        # Holding a thousand parts between the passes' activations would fragment the heap.
        result, done = self.x.new_empty(*cotangents.shape[:2], *self.x.shape[1:]), 0
        for part in parts:
            result[:, done : done + part.shape[1]] = part
            done += part.shape[1]
        return result

    def pull_and_push(self, cotangent: Tensor, weights: Tensor | float) -> tuple[Tensor, Tensor]:
        """``u = J^T v``, differentiable, and ``J (weights * u)``, not."""
        with torch.enable_grad():
            cotangent = cotangent.clone() if cotangent.requires_grad else cotangent.detach().requires_grad_()
            pulled = self.pull(cotangent, graph=True)
        # J^T v is linear in v, so its derivative in v is J.
        return pulled, self.gradient(pulled, weights * pulled.detach(), of=cotangent)


def over_rows(f: Model, x: Tensor, work: Callable[[Linearization, slice], Tensor]) -> Tensor:
    """`work` on as many rows at a time as suit the device; on all at once if `f` uses batch statistics."""
    if len(x) == 0:
        raise ValueError("x has no rows.")
    with without_replicas(f):
        trial = Linearization(f, x[:TRIAL_ROWS]) if len(x) > TRIAL_ROWS else None
        pulls = 0 if trial is None else len(x) * trial.logits.shape[1]
        if x.is_cpu and pulls >= _LEAST_PULLS_FOR_SPEEDUPS:
            plain = Trial(f, x[:TRIAL_ROWS], second_order=True, in_weights=torch.is_grad_enabled())
            f = in_full_precision(plain, Workload(per_pass=len(x), total=pulls, constant_weights=False))
        if trial is None or trial.batchnorm.used_batch_statistics:
            return on_rows(f, x, work, slice(None))
        return torch.cat(list(in_chunks(partial(on_rows, f, x, work), len(x), rows_per_chunk(trial))))


def on_rows(f: Model, x: Tensor, work: Callable[[Linearization, slice], Tensor], rows: slice) -> Tensor:
    """The model runs under the caller's autocast, and the maths in full precision."""
    at = Linearization(f, x[rows])
    with without_autocast(x.device.type):
        return work(at, rows)


def rows_per_chunk(trial: Linearization) -> int:
    """How many rows like those of `trial` to pull back together, along every class."""
    row_bytes, classes = trial.activation_bytes / len(trial.x), trial.logits.shape[1]
    kept = classes * (2 * row_bytes + 3 * trial.logits[0].nbytes)
    return chunk_size(trial.x.device, kept, row_bytes / _TYPICAL_TENSORS)


def jacobian(f: Model, x: Tensor, *, create_graph: bool = False) -> Tensor:
    """Each row's Jacobian of the logits, of shape ``(n, c, *input)``.

    Rows never mix, even under train-mode BatchNorm. `create_graph` makes the result differentiable in the weights.
    A result larger than a quarter of the free memory raises `MemoryError` at once.

    Examples:
        >>> layer = torch.nn.Linear(3, 2)
        >>> torch.allclose(jacobian(layer, torch.randn(5, 3))[0], layer.weight)
        True
    """

    def pull_classes(at: Linearization, _: slice) -> Tensor:
        n, c = at.logits.shape
        graph_bytes = create_graph * at.activation_bytes * len(x) / n
        what = f"The Jacobian of {len(x)} inputs with {c} classes"
        require_memory(c * (2 * x.nbytes + graph_bytes), x.device, what, "Pass fewer inputs at a time.")
        axes = torch.eye(c, dtype=at.logits.dtype, device=x.device)
        return at.pull_each(axes.expand(n, c, c), graph=create_graph)

    return over_rows(f, x, pull_classes)
