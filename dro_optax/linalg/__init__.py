"""The polar factor and the nuclear norm of arrays."""
