"""Regions of one tensor, and gradients that cover only regions. Nothing here needs a manager."""
