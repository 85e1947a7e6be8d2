"""Name-keyed, versioned checkpoints."""
