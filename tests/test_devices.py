"""Meta tensors have no values, so reading one raises, and so does mixing one with a tensor left on the CPU."""

from functools import partial

import pytest
import torch
from torch import nn

from art_geometry.adapter.network import Network
from art_geometry.attacks.atrm_search import ATRMOptions, ATRMSearch
from art_geometry.geometry import ThreatModel, hessian_vector_product, isometry_penalty, jacobian
from art_geometry.runtime import chunks


def problem():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)]
    return (
        nn.Sequential(*layers).to("meta"),
        torch.empty(6, 1, 8, 8, device="meta"),
        torch.zeros(6, device="meta").long(),
    )


@pytest.mark.parametrize("probes", [None, 1])
@pytest.mark.parametrize("options", [{}, {"matrix_norm": "spectral"}, {"condition": "bound"}], ids=str)
def test_the_penalty_stays_on_the_device_and_reads_no_value(probes, options):
    model, x, _ = problem()
    isometry_penalty(model, x, 2.0, probes=probes, mask=torch.ones(8, 8), **options).sum().backward()
    assert model[0].weight.grad.is_meta


def test_derivatives_stay_on_the_device():
    model, x, labels = problem()
    assert jacobian(model, x).is_meta and hessian_vector_product(model, x, labels, x).is_meta


@pytest.mark.parametrize("norm", [1, 2, 3, torch.inf])
@pytest.mark.parametrize(
    "options", [{}, {"metric": "hessian", "lanczos_steps": 2}, {"sigma": 1.0, "decay": 0.5}], ids=str
)
def test_the_atrm_loop_stays_on_the_device_and_reads_no_value(norm, options):
    model, x, labels = problem()
    model.logits, model.unit, model.differentiable = model.eval().forward, x.new_ones(()), True
    model.nb_classes, model._is_bare = 5, False
    model.gradient = partial(Network.gradient, model)
    threat = ThreatModel(norm, x.new_ones(1, 1, 1, 1), (x.new_zeros(()), x.new_ones(())))
    search = ATRMSearch(model, ATRMOptions(max_iter=2, num_random_init=1, **options), x, labels, threat, threat.radius)
    assert search.run().x_adv.is_meta


def test_chunks_on_a_gpu_follow_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * 2**30, 80 * 2**30))
    statistics = {"reserved_bytes": {"all": {"current": 2 * 2**30}}, "allocated_bytes": {"all": {"current": 2**30}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: statistics)
    assert chunks.chunk_size(torch.device("cuda"), 2**20) == 1024
