"""Benchmarks. Run each as a module from the repository root; docs/results.md has the commands."""
