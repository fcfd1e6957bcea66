"""A classifier's `predict` as a dense ReLU network, or a refusal that names what else it does."""

import math
from dataclasses import astuple, dataclass

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from art.preprocessing.standardisation_mean_std import StandardisationMeanStd, StandardisationMeanStdPyTorch

from art_geometry.adapter.decisions import Decisions
from art_geometry.adapter.network import Network
from art_geometry.adapter.outputs import Outputs
from art_geometry.certificates.affine import UNIT_ROUNDOFF, Affine
from art_geometry.certificates.operations import Chain, Ending
from art_geometry.certificates.tracing import refusal, trace
from art_geometry.runtime.checkpoints import digest
from art_geometry.runtime.randomness import random_state

_BATCH_SIZES = (2, 1031)  # a model must compute the same on both
_SQUASHING_ROUNDINGS = 128  # far more than any exponential, sum and division take
_KINDS = {Ending.SOFTMAX: {"probabilities"}, Ending.SIGMOID: {"sigmoids"}}


@dataclass(frozen=True)
class DenseNetwork:
    """`predict` gives a class whenever its logit leads all others by more than `least_lead`.

    Attributes:
        layers: With a ReLU after each but the last, which gives one logit per class.
    """

    layers: tuple[Affine, ...]
    least_lead: float

    def leads(self, label: int) -> tuple[Affine, ...]:
        """Layers whose outputs, one for each rival class, are all positive only where `predict` gives `label`."""
        classes = np.eye(len(self.layers[-1].bias))
        differences = classes[label] - np.delete(classes, label, axis=0)
        last = self.layers[-1].then(Affine.exact(differences, np.full(len(differences), -self.least_lead)))
        return (*self.layers[:-1], last)


def plain_predict_obstacle(classifier: PyTorchClassifier) -> str | None:
    """What makes `predict` more than a standardization and a call of the model, if anything does."""
    if type(classifier) is not PyTorchClassifier or "predict" in vars(classifier):
        return f"the predict method of this {type(classifier).__name__}"
    for step in (*classifier.preprocessing_operations, *(classifier.postprocessing_defences or [])):
        if step.apply_predict and type(step) not in (StandardisationMeanStd, StandardisationMeanStdPyTorch):
            return f"the defence {type(step).__name__}"
    return None


def scores(network: Network, x: torch.Tensor) -> torch.Tensor:
    """What a plain `predict` returns, on the device."""
    output: torch.Tensor = network.call(network.preprocessing.for_prediction(x))[-1]
    return output.reshape(len(x), -1).float()


def read(network: Network, decisions: Decisions, norm: float) -> DenseNetwork:
    if norm != math.inf:
        raise ValueError("An exact proof is in L-infinity. For an L2 radius, use certify(..., sigma=).")
    if obstacle := plain_predict_obstacle(network.classifier):
        raise refusal(obstacle)
    if network.call.drifting is not None:
        raise refusal("a model that changes its own buffers as it predicts")
    backend = torch.backends.cuda if network.device.type == "cuda" else torch.backends.mkldnn
    if backend.matmul.fp32_precision not in ("none", "ieee"):
        raise ValueError("An exact proof needs full precision. Call torch.set_float32_matmul_precision('highest').")

    generators = digest(random_state())
    chain, again = (trace(lambda x: scores(network, x), network.sample, rows) for rows in _BATCH_SIZES)
    if decisions.randomized or digest(random_state()) != generators:
        raise refusal("a model that draws random numbers")
    dense = _with_decision(chain, network.outputs)
    if digest(astuple(dense)) != digest(astuple(_with_decision(again, network.outputs))):
        raise refusal("a model that changes with the batch size, or from call to call")
    _require_same_logits(dense, network)
    return dense


def _with_decision(chain: Chain, outputs: Outputs) -> DenseNetwork:
    if outputs.kind not in _KINDS.get(chain.ending, {"logits", "log_probabilities"}):  # type: ignore[arg-type]
        raise refusal(f"these outputs as {outputs.kind}; check outputs=")
    per_class = np.array([[0.0], [1.0]]) if outputs.width == 1 else np.eye(outputs.width)
    thresholds = np.zeros(len(per_class))
    thresholds[1] = outputs.shift
    layers = (*chain.layers[:-1], chain.layers[-1].then(Affine.exact(per_class, -thresholds)))
    # A rounding of a probability p moves its logit by up to 1 / (1 - p) times as much.
    least_lead = _SQUASHING_ROUNDINGS * UNIT_ROUNDOFF * (1 + math.exp(abs(outputs.shift))) if chain.ending else 0.0
    return DenseNetwork(tuple(layer.dense() for layer in layers), least_lead)


@torch.no_grad()
def _require_same_logits(dense: DenseNetwork, network: Network) -> None:
    """A second line of defence: on real rows, the model must stay within the errors that the proof allows it."""
    found = network.logits(network.sample).cpu().double().numpy()
    for values, logits in zip(network.sample.flatten(1).cpu().double().numpy(), found, strict=True):
        error = np.zeros_like(values)
        for number, layer in enumerate(dense.layers):
            values = values.clip(0) if number else values
            error = np.abs(layer.weight) @ error + layer.error(np.abs(values) + error)
            values = layer.weight @ values + layer.bias
        # A softmax forgets a shift of all logits.
        if not np.ptp(logits - values) <= 2 * (error.max() + dense.least_lead):
            raise refusal("this model, whose logits differ from those of its trace")
