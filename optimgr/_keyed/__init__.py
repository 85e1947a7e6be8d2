"""A table keyed by id."""
