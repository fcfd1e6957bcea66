"""From users' models, weights and data files to a classifier and arrays."""
