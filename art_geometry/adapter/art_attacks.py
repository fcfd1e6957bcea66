"""Any ART attack, called on tensors."""

from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from torch import Tensor

from art_geometry.adapter.network import Network
from art_geometry.runtime.modes import module_mode


def check_attack(attack: Any, name: str) -> None:
    if not isinstance(attack, EvasionAttack):
        raise TypeError(f"{name} must be an ART EvasionAttack, not a {type(attack).__name__}.")
    if attack.targeted:
        raise ValueError(f"{name} is targeted, but would be given the true labels. Pass targeted=False to it.")


def generate(attack: EvasionAttack, network: Network, x: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
    """`attack.generate`, with the mask enforced, and with no mark left on the model or on the attack."""
    one_hot = torch.nn.functional.one_hot(labels, network.nb_classes).float().cpu().numpy()
    keywords = {} if mask is None else {"mask": mask.expand_as(x).float().cpu().numpy()}
    # ART's loss_gradient overwrites the weights' gradients in place, and its attacks leave eval mode on.
    gradients = [(weight, weight.grad) for weight in network.model.parameters()]
    verbose = getattr(attack, "verbose", False) is True and "verbose" in attack.attack_params
    try:
        for weight, _ in gradients:
            weight.grad = None
        if verbose:
            attack.set_params(verbose=False)
        with module_mode(network.model, training=False):
            x_adv = network.tensor(np.asarray(attack.generate(x.cpu().numpy().copy(), one_hot, **keywords)))
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient
        if verbose:
            attack.set_params(verbose=True)
    return x_adv if mask is None else torch.where(mask != 0, x_adv, x)
