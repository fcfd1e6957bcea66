import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import art_geometry as ag
from tests.distributed_job import LOADER_ROWS, job


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += [
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "-m",
        "tests.distributed_job",
        *map(str, arguments),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, timeout=200
    )


def test_two_processes_survive_a_kill_and_match_one(tmp_path):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    job(alone)
    assert torchrun(shared, "die").returncode != 0
    assert len(torch.load(shared / "run.pt")["state"]["history"]) == 2
    resumed = torchrun(shared)
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stderr.count("Training:  50%|") <= 2 and "Training:   0%" not in resumed.stderr
    expected = torch.load(alone / "rank0.pt")
    for rank in (0, 1):
        found = torch.load(shared / f"rank{rank}.pt")
        torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-9)
        for key in ("accuracy", "penalty", "val_accuracy"):
            assert [r[key] for r in found["history"]] == pytest.approx([r[key] for r in expected["history"]], rel=1e-5)
    merged, single = ag.Report.load(shared / "report.json"), ag.Report.load(alone / "report.json")
    assert (merged.outcome == single.outcome).all() and merged.settings["processes"] == 2
    assert merged.attacks["first look"]["attacked"] == merged.correct.sum()
    for name in ("exact.json", "smoothing.json"):
        together, single = (ag.Certificates.load(folder / name) for folder in (shared, alone))
        assert (together.outcome == single.outcome).all() and np.array_equal(together.draws, single.draws)
    assert_every_row_is_seen(*(torch.load(shared / f"rows{rank}.pt") for rank in (0, 1)))


def assert_every_row_is_seen(first, second):
    # Loaders that shuffle differently cannot be told from loaders that have split the rows, so neither is split.
    times = dict.fromkeys(first, 1) | {"repeated augmentation": 3, "shuffled by its own generator": 2}
    seen = {name: [sorted(a + b) for a, b in zip(first[name], second[name], strict=True)] for name in first}
    assert seen == {name: [sorted([*range(LOADER_ROWS)] * times[name])] * 2 for name in first}
    assert all((first[name][0] == first[name][1]) == (name == "in order") for name in first)
