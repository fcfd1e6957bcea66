"""How torch runs a model: module modes, BatchNorm statistics, kernels, chunks, checkpoints and ranks."""
