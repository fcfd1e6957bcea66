"""Searches on tensors, and the ART attacks over them."""
