"""One training loop, and each method as a small objective."""
