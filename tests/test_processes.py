"""GPUs and several processes, with CUDA mocked. test_distributed.py starts real processes."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import art_geometry as ag
from art_geometry.cli import main
from art_geometry.runtime import ranks
from art_geometry.runtime.precision import has_bfloat16
from tests.support import DEVICE, digits, digits_classifier

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="CUDA is mocked")
X, Y = (part[:6] for part in digits()[2:])


@pytest.fixture
def cuda(monkeypatch):
    """Four cards that are not yet initialized. As in torch, a seed given before then replaces the queued one."""
    state = SimpleNamespace(initialized=False, seed=1234, card=None)
    mocks = {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "is_initialized": lambda: state.initialized,
        "init": lambda: setattr(state, "initialized", True),
        "set_device": lambda card: setattr(state, "card", card),
        "manual_seed": lambda seed: setattr(state, "seed", seed),
        "manual_seed_all": lambda seed: setattr(state, "seed", seed),
        "get_rng_state_all": lambda: [state.seed],
        "set_rng_state_all": lambda seeds: setattr(state, "seed", seeds[0]) if seeds else None,
    }
    digits_classifier()  # trained once, before CUDA seems to be there
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
        monkeypatch.setattr(torch.cuda.random, name, mock, raising=False)
    return state


@pytest.mark.parametrize(
    "command", ["evaluate users_models:factory --eps 0.1", "train users_models:factory --out w.pt"]
)
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_the_seed_reaches_cuda_before_its_first_use(command, device, cuda, monkeypatch, tmp_path):
    seeds = []

    def factory():
        seeds.append(cuda.seed)
        raise KeyboardInterrupt  # before anything needs a real card

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "users_models", SimpleNamespace(factory=factory))
    np.savez("data.npz", x=X, y=Y)
    main(f"{command} --data data.npz --seed 7 --device {device}".split())
    assert seeds == [7] and cuda.seed == 1234


@pytest.mark.parametrize("initialized", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda c: ag.evaluate(c, X, Y, eps=0.5, protocol="standard", verbose=False),
        lambda c: ag.evaluate(c, X, Y, eps=0.1, protocol="fast", verbose=False),
        lambda c: ag.StandardAutoAttack(c, eps=0.5, seed=3, verbose=False).generate(X, Y),
        lambda c: ag.profile(c, X, verbose=False),
    ],
    ids=["standard", "fast", "attack", "profile"],
)
def test_work_on_the_cpu_leaves_cudas_seed_alone(call, initialized, cuda):
    cuda.initialized = initialized
    call(digits_classifier())
    assert (cuda.seed, cuda.initialized) == (1234, initialized)


@pytest.mark.parametrize(("major", "native"), [(7, False), (8, True)], ids=["T4 or V100", "A100"])
def test_only_native_bfloat16_counts_on_a_gpu(major, native, cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    assert has_bfloat16(torch.device("cuda")) == native


@pytest.mark.parametrize("flag", ["avx512_bf16", "amx_bf16", "avx512_f", "avx2"])
def test_only_native_bfloat16_counts_on_a_cpu(flag, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, flag: True})
    assert has_bfloat16(torch.device("cpu")) == flag.endswith("bf16")


@pytest.mark.parametrize(
    ("name", "cards"), [("auto", [0, 1]), ("cuda", [0, 1]), ("cuda:0", [0, 1]), ("cuda:2", [2, 3])]
)
def test_each_rank_takes_a_card_of_its_own(name, cards, cuda, monkeypatch):
    for rank, card in enumerate(cards):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert ranks.start_device(name) == torch.device("cuda", card) and cuda.card == card


def test_more_ranks_than_cards_are_refused(cuda, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(ValueError, match="needs GPU 4, but torch finds 4"):
        ranks.start_device("cuda:3")


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), ("cuda", "nccl")])
def test_the_backend_follows_the_device(device, backend, monkeypatch):
    events = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "init_process_group", events.append)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: events.append("left"))
    with ranks.torchrun_group(torch.device(device)):
        events.append("work")
    assert events == [backend, "work", "left"]


def test_only_the_first_rank_downloads(monkeypatch):
    local, meeting, downloads = threading.local(), threading.Barrier(2, timeout=600), []
    monkeypatch.setattr(ranks, "index", lambda: local.rank)
    monkeypatch.setattr(ranks, "gather", lambda value: meeting.wait())

    def work(rank):
        local.rank = rank
        with ranks.first_goes_first():
            if not downloads:
                time.sleep(0.05)
                downloads.append(rank)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1, 0)))
    assert downloads == [0]
