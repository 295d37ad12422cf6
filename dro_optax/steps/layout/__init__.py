"""Reads a tree of parameters as matrices."""
