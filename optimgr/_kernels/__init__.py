"""Arithmetic and copies on raw memory. This layer knows tensors and numbers only."""
