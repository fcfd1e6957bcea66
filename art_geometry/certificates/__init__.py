"""Proofs of robustness: randomized smoothing, and exact solving for small dense ReLU networks."""
