"""Whole problems: decision studies, and benchmarks of `solve`."""
