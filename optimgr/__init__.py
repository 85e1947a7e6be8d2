"""Add, remove, freeze and reset the parameters of any PyTorch optimizer."""
