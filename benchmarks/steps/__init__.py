"""Benchmarks of the optimizer steps."""
