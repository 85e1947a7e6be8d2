"""Keeping the ranks of torch's distributed engines in step as the parameters change."""
