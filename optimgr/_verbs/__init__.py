"""A file for each family of verbs. A verb checks its arguments and writes an `Edit`."""
