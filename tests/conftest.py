import numpy as np
import pytest
import torch
from hypothesis import settings
from pyautoattack.square import SquareAttack

from tests.support import DEVICE

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _seed():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _short_square(request, monkeypatch):
    """Square's 5,000 queries take seconds on any model, and most tests only need it to run."""
    if "full_square" not in request.keywords:
        run = SquareAttack.attack_single_run

        def shortened(attack, x, y):
            attack.n_queries = 300
            return run(attack, x, y)

        monkeypatch.setattr(SquareAttack, "attack_single_run", shortened)


@pytest.fixture
def bfloat16(monkeypatch):
    """Lets mixed precision run on any CPU."""
    monkeypatch.setattr("art_geometry.runtime.speedups.has_bfloat16", lambda device: True)


@pytest.fixture
def on_device():
    with torch.device(DEVICE):
        yield
