"""Growing and pruning parameters in place, with their state."""
