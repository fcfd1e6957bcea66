"""The papers' networks, data sets and experiments."""
