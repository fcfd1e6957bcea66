"""Benchmarks. Run each as a module from the repository root; docs/benchmarks.md has the commands."""
