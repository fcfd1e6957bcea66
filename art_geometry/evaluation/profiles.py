"""Each point's local geometry."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_geometry.adapter.arrays import check_inputs
from art_geometry.adapter.capabilities import require_gradient, require_independent_rows
from art_geometry.adapter.keywords import refuse_unknown
from art_geometry.adapter.network import opened
from art_geometry.adapter.schema import Schema
from art_geometry.adapter.threats import radii
from art_geometry.evaluation.feed import DataOptions, Feed
from art_geometry.evaluation.in_parts import require_shared
from art_geometry.geometry.fisher import eigenvalues, fisher_gram
from art_geometry.geometry.jacobians import rows_per_chunk
from art_geometry.geometry.penalties import IsometryPenalty
from art_geometry.geometry.simplex import boundary_distance
from art_geometry.reporting.profile import Profile
from art_geometry.runtime import ranks
from art_geometry.runtime.arguments import require_integer, require_number
from art_geometry.runtime.chunks import in_chunks
from art_geometry.runtime.randomness import seeded
from art_geometry.runtime.speedups import Workload


def profile(
    classifier: PyTorchClassifier | nn.Module,
    x: Any,
    *,
    radius: float | None = None,
    mask: Any = None,
    clip_values: Any = None,
    preprocessing: tuple[Any, Any] | None = None,
    batch_size: int = 128,
    outputs: str = "auto",
    threshold: float | None = None,
    verbose: bool = True,
    **unknown: Any,
) -> Profile:
    """Each point's Fisher spectrum, distance to the boundary, isometry defect and first-order radius.

    `radius` is the partial-isometry radius to measure the defect against. The other arguments are as in `evaluate`.
    """
    refuse_unknown(unknown, profile, "profile")
    require_integer("batch_size", batch_size)
    if radius is not None:
        require_number("radius", radius, positive=True)
    feed, parts = Feed(classifier, x, None, DataOptions(clip_values=clip_values, preprocessing=preprocessing)), []
    with seeded(0):  # a loader draws from torch's generator
        for part in feed.unlabelled(batch_size):
            if feed.source.streamed:
                require_shared(part, mask=mask)
            parts.append(_profile(feed.classifier, part.x, radius, mask, batch_size, outputs, threshold, verbose))
    return Profile(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Profile)))


def _profile(
    classifier: PyTorchClassifier,
    x: Any,
    radius: float | None,
    mask: Any,
    batch_size: int,
    outputs: str,
    threshold: float | None,
    verbose: bool,
) -> Profile:
    schema, x = Schema.of(x), check_inputs(classifier, x)
    classes = classifier.nb_classes
    logits, spectrum = torch.empty(len(x), classes).double(), torch.empty(len(x), classes - 1).double()
    with opened(classifier, x, outputs=outputs, threshold=threshold) as network:
        require_gradient(network)
        require_independent_rows(network)
        model = network.for_search(Workload(per_pass=min(len(x), batch_size), total=len(x) * classes))
        movable = radii(network, 1.0, "eps", mask, x.shape, schema)

        def measure(rows: slice) -> int:
            at = model.linearize(network.tensor(x[rows]), twice=False)
            gram = fisher_gram(at, movable if len(movable) == 1 else movable[rows])
            logits[rows] = at.logits.detach().cpu()
            spectrum[rows] = eigenvalues(gram.double()).flip(1).clamp_min(0).cpu()
            return len(gram)

        size = min(batch_size, rows_per_chunk(model.linearize(network.sample, twice=False)))
        with ranks.progress_bar(len(x), "Profile", verbose) as progress:
            for done in in_chunks(measure, len(x), size):
                progress.update(done)
    if undefined := int(spectrum.isnan().any(1).sum()):
        raise FloatingPointError(f"The classifier's outputs or gradients are not finite on {undefined} inputs.")
    if radius is None:
        defect = ((spectrum - spectrum.mean(1, keepdim=True)).norm(dim=1) / spectrum.norm(dim=1)).nan_to_num(0)
    else:
        defect = IsometryPenalty().of_spectrum(spectrum * radius**2, logits, radius)
    distance = boundary_distance(logits)
    reach = torch.where(distance > 0, distance / spectrum[:, 0].sqrt(), 0)
    return Profile(*(values.numpy() for values in (logits.argmax(1), spectrum, distance, defect, reach)))
