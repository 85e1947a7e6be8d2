"""The step: find what is touched, choose a kernel or the optimizer's own code, and launch."""
