"""Searches on tensors, over a small interface of logits and gradients. Nothing here knows of ART."""
