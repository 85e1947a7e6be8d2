"""The numba backend. Importing any module here imports numba."""
