"""A linear credit model with its applicants, and by enumeration the rows that can be flipped."""

import itertools

import numpy as np
import pandas as pd
import torch

import art_geometry as ag

JOBS = ["job_clerk", "job_nurse", "job_pilot"]
WEIGHTS, BIAS = np.array([4e-4, -6e-4, 0.11, -0.53, -0.4, 0.1, 0.9]), -21.7
EPS = {"income": 2000, "debt": 1500, "age": 3, "cards": 2.5, "job": 2.2}
RADII = np.array([2000, 1500, 3, 2.5, 2.2, 2.2, 2.2])
RULES = {"increasing": ["age"], "decreasing": ["debt"], "integer": ["age", "cards"], "one_hot": ["job"]}
CONSTRAINTS = ag.Constraints(**RULES)


def applicants(rows):
    random = np.random.default_rng(0)
    table = {
        "income": random.normal(60_000, 6_000, rows).round(2),
        "debt": random.uniform(2_000, 10_000, rows).round(2),
        "age": random.integers(20, 50, rows),
        "cards": random.integers(3, 8, rows),
        "job": random.choice(["clerk", "nurse", "pilot"], rows),
    }
    return pd.get_dummies(pd.DataFrame(table))


def scorer():
    layer = torch.nn.Linear(7, 2)
    layer.load_state_dict({"weight": torch.tensor(np.stack([0 * WEIGHTS, WEIGHTS])), "bias": torch.tensor([0, BIAS])})
    return layer


def decisions(x):
    return (np.asarray(x, float) @ WEIGHTS + BIAS > 0).astype(int)


def can_flip(table, norm):
    """Tries every age, number of cards and job. Income and debt then have a closed form, the dual norm."""
    x, dual = table.to_numpy(float), {1: np.inf, 2: 2, np.inf: 1}[norm]
    score, flips = x @ WEIGHTS + BIAS, np.zeros(len(x), bool)
    # Debt can only fall, which helps only those who were refused.
    reach = np.linalg.norm(np.abs(WEIGHTS * RADII)[:2] * np.c_[np.ones(len(x)), score <= 0], dual, axis=1)
    for age, cards, job in itertools.product(range(4), range(-2, 3), np.eye(3)):
        change = np.c_[np.tile([0, 0, age, cards], (len(x), 1)), job - x[:, 4:]]
        used = np.linalg.norm(change / RADII, norm, axis=1)
        left = 1 if norm == np.inf else (1 - used**norm).clip(0) ** (1 / norm)
        flips |= (used <= 1) & (np.sign(score) * (score + change @ WEIGHTS) < left * reach)
    return flips


def assert_valid(table, x_adv, norm):
    change = x_adv - table.to_numpy(x_adv.dtype)
    assert np.linalg.norm(change / RADII, norm, axis=1).max() <= 1 + 1e-5
    assert (change[:, 1] <= 0).all() and (change[:, 2] >= 0).all() and (x_adv[:, 2:] % 1 == 0).all()
    assert (np.sort(x_adv[:, 4:]) == [0, 0, 1]).all()
