"""The step: find gradients, check layouts, then give each tensor to what can step it."""
