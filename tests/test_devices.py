"""Meta tensors have no values, so reading one raises, and so does mixing one with a tensor left on the CPU."""

import pytest
import torch
from torch import nn

from art_geometry.geometry import hessian_vector_product, isometry_penalty, jacobian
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


def test_chunks_on_a_gpu_follow_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * 2**30, 80 * 2**30))
    statistics = {"reserved_bytes": {"all": {"current": 2 * 2**30}}, "allocated_bytes": {"all": {"current": 2**30}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: statistics)
    assert chunks.chunk_size(torch.device("cuda"), 2**20, 2**20) == 1024
