"""The papers' networks and experiments, and the demo."""
