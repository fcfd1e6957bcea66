"""How torch runs a model: modes, second derivatives, checked speed-ups, chunks, checkpoints and ranks."""
