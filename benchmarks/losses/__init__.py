"""Benchmarks of the robust losses."""
