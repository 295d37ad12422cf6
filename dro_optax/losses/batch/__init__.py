"""Turns what users bring into clean rows, and works on them in chunks and on meshes."""
