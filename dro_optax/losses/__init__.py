"""Robust losses: the entropic dual, its kernels and estimators, and its relatives."""
