"""Which tensors are managed, in which group, under which name and with which flags."""
