"""Benchmarks and studies of the losses that reweight rows."""
