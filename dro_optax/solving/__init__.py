"""Fits parameters to a robust loss."""
