"""Option checks, and the array and mesh helpers that both halves use."""
