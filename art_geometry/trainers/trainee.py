"""The model under training, with the speed-ups that have passed their check in each mode in which it runs."""

from functools import cached_property

from art_geometry.adapter.network import Network
from art_geometry.geometry.jacobians import Model
from art_geometry.geometry.movable_gates import with_movable_gates
from art_geometry.runtime.modes import kept_buffers, module_mode
from art_geometry.runtime.speedups import QuickForward, Workload, in_bfloat16, in_full_precision
from art_geometry.runtime.trial import Trial
from art_geometry.search.model import SearchModel
from art_geometry.trainers.batches import Source
from art_geometry.trainers.options import FitOptions


class Trainee:
    """Each form is checked when it is first used."""

    def __init__(self, network: Network, source: Source, options: FitOptions) -> None:
        self.network, self.options = network, options
        total = source.batch_size * source.steps * options.nb_epochs
        self._workload = Workload(per_pass=source.batch_size, total=total, constant_weights=False)

    @cached_property
    def forward(self) -> QuickForward:
        """The training logits, for a loss."""
        return self._checked(self.network.training_logits, second_order=False)

    @cached_property
    def twice_differentiable(self) -> QuickForward:
        """The training logits, for a `Linearization`."""
        return self._checked(self.network.training_logits, second_order=True)

    @cached_property
    def with_gates(self) -> QuickForward:
        """`twice_differentiable` with movable gates. They sit inside the speed-ups, which have a ReLU of their own."""
        return self._checked(with_movable_gates(self.network.training_logits), second_order=True)

    @cached_property
    def for_search(self) -> SearchModel:
        """Use it in eval mode."""
        with module_mode(self.network.model, training=False), kept_buffers(self.network.model):
            return self.network.for_search(self._workload, self.options.mixed_precision)

    def _checked(self, logits: Model, *, second_order: bool) -> QuickForward:
        model, options = self.network.model, self.options
        with module_mode(model, training=True, freeze_batchnorm=options.freeze_batchnorm), kept_buffers(model):
            trial = Trial(logits, self.network.sample, second_order=second_order, in_weights=True)
            precise = in_full_precision(trial, self._workload)
            return in_bfloat16(trial, self._workload, precise, options.mixed_precision) or precise
