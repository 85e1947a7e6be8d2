"""Which tensors are managed, in which group and under which name."""
